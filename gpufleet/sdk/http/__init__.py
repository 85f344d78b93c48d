"""The HTTP transport. `Client` serves any server, and `Api` adds what a vendor's JSON API needs."""

from gpufleet.sdk.http.api import Api, ErrorDetail, Vendor, encode_json, segment
from gpufleet.sdk.http.auth import Auth, Authorization, Renewable
from gpufleet.sdk.http.client import Client
from gpufleet.sdk.http.connection import Params, Request, Response, Retry, Server
from gpufleet.sdk.http.errors import ApiError, Dropped, NotSent, Refused, Silent
from gpufleet.sdk.http.events import ServerEvent
from gpufleet.sdk.http.fields import Fields, read_each
from gpufleet.sdk.http.proxies import is_loopback
from gpufleet.sdk.http.rate_limit import Priority, RateLimiter

__all__ = [
    "Api",
    "ApiError",
    "Auth",
    "Authorization",
    "Client",
    "Dropped",
    "ErrorDetail",
    "Fields",
    "NotSent",
    "Params",
    "Priority",
    "RateLimiter",
    "Refused",
    "Renewable",
    "Request",
    "Response",
    "Retry",
    "Server",
    "ServerEvent",
    "Silent",
    "Vendor",
    "encode_json",
    "is_loopback",
    "read_each",
    "segment",
]
