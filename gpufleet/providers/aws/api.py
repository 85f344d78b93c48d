"""Calls to AWS. botocore builds, signs and parses them; the SDK's transport sends them, with a deadline."""

import random
import ssl
import threading
from contextvars import ContextVar
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from gpufleet.providers.aws import AwsSettings, login
from gpufleet.sdk import Deadline, ProviderError, RateLimited, Rejected, TimedOut, Uncertain
from gpufleet.sdk.http import ApiError, Client, Fields, NotSent, Refused, Request, Retry, Server
from gpufleet.sdk.text import plain
from gpufleet.sdk.threads import abandonable

ATTEMPTS = 3
BACKOFF_SECONDS = 0.4
MOST_PAGES = 200
LONGEST_QUOTE = 400

# These come as HTTP 500, and yet are definite.
NO_CAPACITY = (
    "InsufficientInstanceCapacity",
    "InsufficientHostCapacity",
    "InsufficientCapacity",
    "InsufficientReservedInstanceCapacity",
    "UnfulfillableCapacity",
    "ReservationCapacityExceeded",
    "InsufficientFreeAddressesInSubnet",
    "SpotMaxPriceTooLow",
    "Unsupported",
)
DENIED = ("UnauthorizedOperation", "AccessDenied", "AccessDeniedException")
_THROTTLED = ("RequestLimitExceeded", "Throttling", "ThrottlingException", "TooManyRequestsException")
_BAD_LOGIN = (
    "AuthFailure",
    "ExpiredToken",
    "ExpiredTokenException",
    "InvalidClientTokenId",
    "RequestExpired",
    "SignatureDoesNotMatch",
    "UnrecognizedClientException",
)
_IAM_PREFIXES = {"service-quotas": "servicequotas"}

_call: ContextVar[tuple[Deadline, bool]] = ContextVar("call")  # and whether it only reads


class Operation(NamedTuple):
    name: str
    region: str
    service: str = "ec2"


class Api:
    """Threads may share it. Building one reads nothing.

    `Refused`, `RateLimited` and `NotSent` changed nothing; after any other failure that is not known.
    """

    def __init__(self, settings: AwsSettings) -> None:
        self._settings = settings
        self._opening, self._lock = threading.Lock(), threading.Lock()
        self._session: Any = None
        self._is_doubted = False  # AWS has refused its credentials
        self._clients: dict[tuple[str, str], Any] = {}
        self._transports: dict[str, Client] = {}

    def session(self, deadline: Deadline, *, anew_if_doubted: bool = False) -> Any:
        """A new one may be another account's, so only a listing asks for that."""

        def current() -> Any:
            with self._opening:
                if self._session is None or (self._is_doubted and anew_if_doubted):
                    self._session, self._clients = login.open_session(self._settings), {}
                    self._is_doubted = False
                session = self._session
            login.renew(session, self._settings)
            return session

        try:
            deadline.check("AWS credentials")
            return abandonable(current, deadline, "AWS credentials")
        except ProviderError as error:
            self._is_doubted = self._is_doubted or not isinstance(error, TimedOut)
            raise NotSent(error.cause, error.fix) from None

    def read(self, operation: Operation, deadline: Deadline, **parameters: object) -> Fields:
        for attempt in range(ATTEMPTS - 1):
            try:
                return self._send(operation, deadline, parameters, only_reads=True)
            except (RateLimited, Uncertain):
                pause = BACKOFF_SECONDS * 2**attempt * random.uniform(0.5, 1.5)
                if deadline.remaining(pause + 1) < pause + 1 or not deadline.wait(pause):
                    raise
        return self._send(operation, deadline, parameters, only_reads=True)

    def records(
        self, operation: Operation, field: str, deadline: Deadline, **parameters: object
    ) -> list[Fields]:
        """The list in `field` of every page. A reply without one is an error, and never an empty account."""
        found: list[Fields] = []
        for _ in range(MOST_PAGES):
            page = self.read(operation, deadline, **parameters)
            if not page[field].is_list:
                raise _unreadable(operation)
            found += page[field].members
            if page["NextToken"].text in (None, parameters.get("NextToken")):
                return found
            parameters["NextToken"] = page["NextToken"].text
        raise _unreadable(operation)

    def change(self, operation: Operation, deadline: Deadline, **parameters: object) -> Fields:
        """It is sent again only while it surely had no effect."""
        for attempt in range(ATTEMPTS - 1):
            try:
                return self._send(operation, deadline, parameters, only_reads=False)
            except RateLimited:
                if deadline.remaining(20) < 20 or not deadline.wait(BACKOFF_SECONDS * 2**attempt):
                    raise
        return self._send(operation, deadline, parameters, only_reads=False)

    def close(self) -> None:
        for transport in [*self._transports.values()]:
            transport.close()

    def _send(
        self, operation: Operation, deadline: Deadline, parameters: dict[str, object], *, only_reads: bool
    ) -> Fields:
        session = self.session(deadline)
        from botocore import exceptions, parsers, xform_name

        token = _call.set((deadline, only_reads))
        try:
            reply = getattr(self._client(session, operation), xform_name(operation.name))(**parameters)
        except exceptions.ClientError as error:
            raise self._explained(operation, Fields(error.response)) from None
        except (parsers.ResponseParserError, ValueError, KeyError, AttributeError, TypeError):
            raise _unreadable(operation) from None
        except exceptions.BotoCoreError as error:  # It could not build or sign the request.
            raise Rejected(f"Cannot ask AWS for {operation.name}: {error}") from None
        finally:
            _call.reset(token)
        return Fields(reply)

    def _client(self, session: Any, operation: Operation) -> Any:
        from botocore.config import Config

        with self._lock:
            if (client := self._clients.get((operation.service, operation.region))) is None:
                config = Config(retries={"total_max_attempts": 1, "mode": "standard"})
                client = session.create_client(operation.service, region_name=operation.region, config=config)
                client.meta.events.register("before-send", self._transmit)
                self._clients[operation.service, operation.region] = client
            return client

    def _transmit(self, request: Any, **_: object) -> Any:
        from botocore.awsrequest import AWSResponse

        (deadline, only_reads), url = _call.get(), urlsplit(request.url)
        headers = [
            (name, value.decode() if isinstance(value, bytes) else value)
            for name, value in request.headers.items()
            if name.lower() != "content-length"
        ]
        body = request.body.encode() if isinstance(request.body, str) else request.body
        sent = Request(
            request.method, url.path or "/", None, headers, body, retry=Retry.UNSENT, only_reads=only_reads
        )
        try:
            response = self._transport(f"{url.scheme}://{url.netloc}").fetch(sent, deadline)
            status, content = response.status, response.body
        except ApiError as error:
            status, content = error.status, error.body
        if content.lstrip()[:9].lower().startswith((b"<!doctype", b"<html")):
            cause = (
                f"The request to {url.netloc} was blocked before reaching the API (HTTP {status}, a web page)"
            )
            kind = NotSent if 400 <= status < 500 else Uncertain
            raise kind(cause, "Check endpoint_url, and any proxy, VPN or firewall.")
        return AWSResponse(request.url, status, {}, _Body(content))

    def _transport(self, url: str) -> Client:
        with self._lock:
            if url not in self._transports:
                bundle = self._session.get_config_variable("ca_bundle") if url.startswith("https") else None
                try:
                    tls = ssl.create_default_context(cafile=bundle) if bundle else None
                except OSError:
                    raise NotSent(f"The AWS ca_bundle {bundle} holds no certificate", "Correct it.") from None
                server = Server(
                    url, "AWS", tls=tls, network_fix="Check the network, any proxy and `regions`."
                )
                self._transports[url] = Client(server, attempts=ATTEMPTS)
            return self._transports[url]

    def _explained(self, operation: Operation, reply: Fields) -> ProviderError:
        code, status = (
            reply["Error"]["Code"].text or "",
            reply["ResponseMetadata"]["HTTPStatusCode"].count or 0,
        )
        message = (reply["Error"]["Message"].text or "").partition(" Encoded authorization")[0]
        message, place = plain(message)[:LONGEST_QUOTE], f"{operation.name} in {operation.region}"
        said = f"({': '.join(filter(None, (code or f'HTTP {status}', message)))})"
        if code in _THROTTLED or status == 429:
            return RateLimited(f"AWS is limiting the rate of {place}", "Try again shortly.")
        if not (code and (400 <= status < 500 or code in NO_CAPACITY)):
            return Uncertain(f"AWS failed at {place} {said}", "The trouble is at AWS's end.")
        cause, fix = f"AWS refused {place} {said}", ""
        if code in DENIED:
            action = f"{_IAM_PREFIXES.get(operation.service, operation.service)}:{operation.name}"
            cause, fix = (
                f"AWS does not allow {place} {said}",
                f"It takes {action}: see docs/providers/aws.md.",
            )
        elif code in _BAD_LOGIN:
            self._is_doubted = True
            cause = f"AWS does not accept the credentials for {place} {said}"
            fix = "Renew them, and check this machine's clock and that the region is enabled."
        return Refused(cause, fix, status=status, message=message, code=code)


class _Body(NamedTuple):
    """What botocore reads a reply from."""

    content: bytes

    def stream(self) -> list[bytes]:
        return [self.content]


def where(**filters: str | list[str]) -> list[dict[str, object]]:
    """EC2's `Filters`. An underscore in a name stands for a hyphen."""
    return [
        {"Name": name.replace("_", "-"), "Values": [values] if isinstance(values, str) else values}
        for name, values in filters.items()
    ]


def _unreadable(operation: Operation) -> Uncertain:
    cause = f"AWS's answer to {operation.name} in {operation.region} cannot be read"
    return Uncertain(cause, "Check endpoint_url and any proxy, or update botocore.")
