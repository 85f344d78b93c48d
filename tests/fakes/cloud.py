"""What the fake vendors share. All have the operations list_machines, launch, terminate and offers."""

import itertools
import secrets
import socket
from dataclasses import dataclass, field
from datetime import UTC, datetime
from importlib import import_module
from importlib.metadata import entry_points
from pathlib import Path

import msgspec

from tests.fakes.server import FakeServer, Refusal


@dataclass
class Product:
    description: str
    per_gpu_hour: float
    sizes: tuple[int, ...]
    memory_gb: int
    regions: tuple[str, ...]
    in_stock: bool = True


@dataclass
class Machine:
    id: str
    name: str
    product: str
    gpus: int
    per_hour: float
    region: str
    status: str  # the vendor's word
    request: dict = field(default_factory=dict)  # the body of its launch
    overrides: dict = field(default_factory=dict)  # laid over its record in every reply
    created_at: datetime = field(default_factory=lambda: datetime.now(UTC))


class FakeCloud(FakeServer):
    type: str  # in the config
    starting: str  # the vendor's statuses
    running: str
    key_header = ("Authorization", "Bearer ")

    def __init__(self, folder, products):
        super().__init__()
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.products = products
        self.machines = {}  # the truth, by id: all that exists and bills
        self.ids = set()  # of all that ever existed
        self.created = []  # every machine that a launch made, gone or not
        self.boots = True  # if False, a new machine stays starting until `boot`
        self.odd_records = []  # added to the listing as they are
        self.api_key = f"api_key_{secrets.token_hex(12)}"
        self.other_keys = set()  # to the same account
        self.key_file = self.folder / "api-key"
        self.key_file.write_text(self.api_key + "\n")
        # Bound and never listening, so that no other program can come to answer there.
        self._closed_port = socket.socket()
        self._closed_port.bind(("127.0.0.1", 0))
        self.ssh_host, self.ssh_port = self._closed_port.getsockname()
        self.ssh_user = "ubuntu"
        self._numbers = itertools.count(1)
        self._providers = []

    @property
    def settings(self):
        """Its entry under `providers` in a config file."""
        return {
            "type": self.type,
            "base_url": self.base_url,
            "api_key_file": str(self.key_file),
            "requests_per_second": 1000,
        }

    def enforce_limits(self):
        """The vendor's rate limit holds from now on. Returns settings with gpufleet's default pace."""
        self.limit = self.published_limit()
        return {key: value for key, value in self.settings.items() if key != "requests_per_second"}

    def switch_account(self):
        """The key file gets the key of another, empty account. Returns the way back."""
        before = self.api_key, self.machines

        def switch(key, machines):
            self.api_key, self.machines = key, machines
            self.key_file.write_text(key)

        switch(f"api_key_{secrets.token_hex(12)}", {})
        return lambda: switch(*before)

    def changes(self):
        """The calls that do more than read."""
        return [call for call in self.calls if call.method != "GET" and call.operation != "offers"]

    def rotate_key(self):
        self.api_key = f"api_key_{secrets.token_hex(12)}"
        self.key_file.write_text(self.api_key)

    def settings_of(self, user):
        """With a key of their own to the same account."""
        (path := self.folder / f"{user}-key").write_text(key := f"{user}_key_{self.type}")
        self.other_keys.add(key)
        return self.settings | {"api_key_file": str(path)}

    def provider(self, folders, name=None, **settings):
        """A new provider on this fake, which closes it."""
        plugin = entry_points(group="gpufleet.providers")[self.type].load()
        module, class_name = plugin.provider.split(":")
        values = {key: value for key, value in (self.settings | settings).items() if key != "type"}
        checked = msgspec.convert(values, plugin.settings, dec_hook=lambda kind, value: kind(value))
        provider = getattr(import_module(module), class_name)(name or self.type, checked, folders)
        self._providers.append(provider)
        return provider

    def close(self):
        for provider in self._providers:
            provider.close()
        super().close()
        self._closed_port.close()

    def add_machine(self, name, product=None, gpus=None, status=None, **overrides):
        """A machine that someone else launched; by default the largest of the first product."""
        product = product or next(iter(self.products))
        kind = self.products[product]
        gpus = kind.sizes[-1] if gpus is None else gpus
        machine = self._new_machine(name, product, gpus, kind.regions[0], status or self.running)
        machine.overrides = overrides
        return machine

    def boot(self, machine):
        machine.status = self.running

    def set_stock(self, in_stock, product=None):
        for key in [product] if product else self.products:
            self.products[key].in_stock = in_stock

    def set_price(self, per_gpu_hour, product=None):
        for key in [product] if product else self.products:
            self.products[key].per_gpu_hour = per_gpu_hour

    def check_access(self, call):
        header, prefix = self.key_header
        if not call.headers.get("User-Agent", "").startswith("gpufleet/"):
            raise Refusal(403, "unknown client")
        if call.headers[header] not in [prefix + key for key in (self.api_key, *self.other_keys)]:
            raise Refusal(401, "invalid API key", "global/invalid-api-key")
        self.finish_booting()

    def finish_booting(self):
        for machine in self.machines.values():
            if self.boots and machine.request and machine.status == self.starting:
                self.boot(machine)

    def rent(self, request, product, gpus, region):
        machine = self._new_machine(request.get("name", ""), product, gpus, region, self.starting)
        machine.request = request
        self.created.append(machine)
        return machine

    def find(self, machine_id):
        if machine_id not in self.machines:
            raise Refusal(404, "no such machine", "global/object-does-not-exist")
        return self.machines[machine_id]

    def new_id(self):
        return f"{self.type[0]}{next(self._numbers):04}{secrets.token_hex(3)}"

    def _new_machine(self, name, product, gpus, region, status, machine_id=None):
        per_hour = round(self.products[product].per_gpu_hour * max(1, gpus), 4)
        machine_id = machine_id or self.new_id()
        with self.lock:
            self.ids.add(machine_id)
            self.machines[machine_id] = Machine(machine_id, name, product, gpus, per_hour, region, status)
            return self.machines[machine_id]


class FakeVmCloud(FakeCloud):
    def __init__(self, folder, products):
        super().__init__(folder, products)
        self.ssh_keys = {}  # public keys by name
        self._host = None

    def run_on(self, host):
        """Let every machine be this real sshd, from `hosts.start_vm`. A launch installs its key there."""
        self._host, self.ssh_host = host, host.name

    def install_key(self, name):
        if self._host:
            self._host.authorize(self.ssh_keys[name])
