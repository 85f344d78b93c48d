"""A cloud with a JSON API and a key."""

from collections.abc import Iterator, Mapping
from typing import ClassVar
from urllib.parse import urlsplit

from gpufleet.deadline import Deadline
from gpufleet.errors import ProviderError
from gpufleet.model import Check
from gpufleet.sdk.cloud.base import Cloud
from gpufleet.sdk.credentials import CloudSettingsT
from gpufleet.sdk.http import Api, Priority, Vendor, is_loopback
from gpufleet.storage import Folders
from gpufleet.text import counted


class ApiCloud(Cloud[CloudSettingsT]):
    """Builds `self.api` from `vendor`, and supplies `account` and the checks of `doctor`."""

    vendor: ClassVar[Vendor]
    readable: ClassVar[Mapping[str, str]] = {}  # for `doctor`: paths by what they list, the machines first

    def __init__(self, name: str, settings: CloudSettingsT, folders: Folders) -> None:
        super().__init__(name, settings, folders)
        self.api = Api(self.vendor, settings)

    def account(self) -> str:
        return self.api.fingerprint()

    def close(self) -> None:
        self.api.close()
        super().close()

    def checks(self, deadline: Deadline) -> Iterator[Check]:
        try:
            yield Check(outcome="ok", finding=f"Found an API key in {self.api.key().source}")
        except ProviderError as error:
            yield Check(outcome="failed", finding=error.cause, fix=error.fix)
            return
        url = urlsplit(self.api.base_url)
        if url.scheme == "http" and not is_loopback(url.hostname or ""):
            yield Check(
                outcome="warning", finding="The key is sent unencrypted", fix="Use https in base_url."
            )
        for position, (what, path) in enumerate(self.readable.items()):
            try:
                self.api.read(path, deadline, priority=Priority.USER)
            except ProviderError as error:
                finding, fix = f"Cannot read {what}: {error.cause}", error.fix or None
                yield Check(outcome="warning" if position else "failed", finding=finding, fix=fix)
                if not position:
                    return
            else:
                yield Check(outcome="ok", finding=f"Can read {what}")
        yield from super().checks(deadline)

    def without_id(self, records: int) -> str | None:
        """The `partial` of an inventory in which this many records had no id."""
        if not records:
            return None
        return (
            f"{counted(records, 'machine')} had no id and may be billing. See {self.vendor.name}'s console."
        )
