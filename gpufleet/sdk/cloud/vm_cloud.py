"""A cloud that rents VMs: its API from `Cloud`, and all that happens over SSH from `RentedProvider`."""

import hashlib
import shutil
from abc import abstractmethod
from collections.abc import Iterator
from typing import ClassVar

from gpufleet.deadline import Deadline
from gpufleet.errors import ProviderError
from gpufleet.model import Check, Node
from gpufleet.sdk.cloud.cloud import Cloud
from gpufleet.sdk.cloud.rented import RentedProvider
from gpufleet.sdk.credentials import CloudSettingsT
from gpufleet.sdk.http import Fields, Priority, Refused, segment
from gpufleet.sdk.ssh.keys import same_key


class VmCloud(Cloud[CloudSettingsT], RentedProvider[CloudSettingsT]):
    ssh_keys_path: ClassVar[str]  # lists and takes `{name, public_key}`

    @abstractmethod
    def to_node(self, key: str, record: Fields) -> Node | None:
        """None for a machine that the vendor says is gone."""

    def content(self, reply: Fields) -> Fields:
        """A reply without its envelope."""
        return reply

    def machine(self, key: str, deadline: Deadline) -> Node | None:
        try:
            record = self.content(self.api.read(f"/instances/{segment(key)}", deadline))
        except Refused as error:
            if error.not_found:
                return None
            raise
        if not record.is_object:
            raise self.api.unreadable("no record of the machine")
        return self.to_node(key, record)

    def registered_key(self, deadline: Deadline) -> str:
        """The name under which the account has the user's SSH key, which is added if it is missing."""
        public = self.keys.public_key(deadline)
        if name := self._name_of(public, deadline):
            return name
        name = f"gpufleet-{hashlib.sha256(public.split()[1].encode()).hexdigest()[:12]}"
        try:
            self.api.change("POST", self.ssh_keys_path, deadline, {"name": name, "public_key": public})
        except ProviderError:
            # It may have arrived all the same, or from another launch at the same moment.
            if not self._name_of(public, deadline):
                raise
        return name

    def further_checks(self, deadline: Deadline) -> Iterator[Check]:
        if not shutil.which("ssh"):
            yield Check(outcome="failed", finding="There is no ssh here", fix="Install the OpenSSH client.")
            return
        if found := self.keys.usable(deadline):
            yield Check(outcome="ok", finding=f"Machines are entered with {found[0]}")
        else:
            yield Check(outcome="ok", finding="No SSH key works without a prompt: the first launch makes one")

    def _name_of(self, public: str, deadline: Deadline) -> str | None:
        listing = self.content(self.api.read(self.ssh_keys_path, deadline, priority=Priority.USER))
        keys = self.api.members(listing, "SSH keys")
        return next((key["name"].text for key in keys if same_key(key["public_key"].text, public)), None)
