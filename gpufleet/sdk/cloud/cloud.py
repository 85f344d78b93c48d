"""What every provider of rented machines does alike."""

from collections.abc import Iterator, Mapping
from typing import ClassVar
from urllib.parse import urlsplit

from gpufleet.deadline import Deadline
from gpufleet.errors import ProviderError
from gpufleet.model import Check
from gpufleet.sdk.credentials import CloudSettingsT
from gpufleet.sdk.http import Api, Priority, Vendor
from gpufleet.sdk.protocols import Provider
from gpufleet.storage import Folders
from gpufleet.text import counted

_THIS_MACHINE = ("localhost", "127.0.0.1", "::1")


class Cloud(Provider[CloudSettingsT]):
    vendor: ClassVar[Vendor]
    readable: ClassVar[Mapping[str, str]]  # for `doctor`: paths by what they list, the machines first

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
        if url.scheme == "http" and url.hostname not in _THIS_MACHINE:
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
        try:
            yield from self.further_checks(deadline)
        except ProviderError as error:
            yield Check(outcome="warning", finding=error.cause, fix=error.fix or None)

    def further_checks(self, deadline: Deadline) -> Iterator[Check]:
        """The vendor's own, made once its machines are known to be readable."""
        return iter(())

    def without_id(self, records: int) -> str | None:
        """The `partial` of an inventory that had such records."""
        if not records:
            return None
        return (
            f"{counted(records, 'machine')} had no id and may be billing. See {self.vendor.name}'s console."
        )
