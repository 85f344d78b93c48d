"""Tests that any provider must pass. Subclass the suite in a pytest module, and give it one fixture:

    import pytest
    from gpufleet.sdk import Folders, Settings
    from gpufleet.sdk.testing import ProviderContract
    from acme_gpus import Acme

    class TestAcme(ProviderContract):
        @pytest.fixture
        def provider(self, tmp_path):
            return Acme("acme", Settings(), Folders(tmp_path / "state", tmp_path / "cache"))

Its source must have a node or a job, and gain or lose none during a test. Tests of a protocol that the
provider lacks are skipped. A second fixture, `hung_provider`, whose source never answers, adds the tests
of deadlines that a healthy source cannot fail. A plugin that declares actions sets `plugin_actions`.

`ProviderContract` only reads. `LaunchContract` also launches its `task` once, **which may cost money**.
"""

import pytest

_MODULES = ("calls", "launch_contract", "provider_contract", "rules")
pytest.register_assert_rewrite(*(f"{__name__}.{name}" for name in _MODULES))

from gpufleet.sdk.testing.launch_contract import LaunchContract  # noqa: E402
from gpufleet.sdk.testing.provider_contract import ProviderContract  # noqa: E402

__all__ = ["LaunchContract", "ProviderContract"]
