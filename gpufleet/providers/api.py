"""`gpufleet.sdk` under its earlier name, for the plugins that were written against it."""

import typing as _typing

from gpufleet import sdk as _sdk
from gpufleet.sdk import *  # noqa: F403
from gpufleet.sdk import __all__ as __all__


@_typing.runtime_checkable
class Launches(_sdk.Launches, _typing.Protocol):  # type: ignore[no-redef]
    """For a provider that lists no pools: gpufleet derives one from `queues`, and from whether it sells."""

    queues: bool  # it accepts a job that does not fit yet
