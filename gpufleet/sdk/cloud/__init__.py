"""Base classes and helpers for providers of rented machines.

`VmCloud` does everything that happens over SSH, whatever client talks to the vendor. `ApiCloud` is for a
vendor with a JSON API and a key. A provider may subclass either, or both.
"""

from gpufleet.sdk.cloud.api_cloud import ApiCloud
from gpufleet.sdk.cloud.base import launched, marked_name, preparing, size_warnings, sold_out, split_name
from gpufleet.sdk.cloud.extras import Periodic, fetch_extras, time_for_extras
from gpufleet.sdk.cloud.rented import VmCloud, register_key

__all__ = [
    "ApiCloud",
    "Periodic",
    "VmCloud",
    "fetch_extras",
    "launched",
    "marked_name",
    "preparing",
    "register_key",
    "size_warnings",
    "sold_out",
    "split_name",
    "time_for_extras",
]
