"""`gpufleet.sdk.testing` under its earlier name, for the plugins that were written against it."""

from gpufleet.sdk.testing import LaunchContract, ProviderContract

__all__ = ["LaunchContract", "ProviderContract"]
