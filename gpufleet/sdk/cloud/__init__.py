"""Base classes and helpers for providers of rented machines.

`VmCloud` does everything that happens over SSH, whatever client talks to the vendor. `ApiCloud` is for a
vendor with a JSON API and a key. A provider may subclass either, or both.
"""

from gpufleet.sdk.cloud.base import ApiCloud, as_rented, launched, marked_name, preparing, split_name
from gpufleet.sdk.cloud.extras import Periodic, fetch_extras, time_for_extras, uncounted
from gpufleet.sdk.cloud.rented import VmCloud

__all__ = [
    "ApiCloud",
    "Periodic",
    "VmCloud",
    "as_rented",
    "fetch_extras",
    "launched",
    "marked_name",
    "preparing",
    "split_name",
    "time_for_extras",
    "uncounted",
]
