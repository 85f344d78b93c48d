"""The made-up vendor of docs/plugins.md. Each machine that it rents is a real sshd of its own."""

from tests.fakes.cloud import FakeCloud, Product
from tests.fakes.server import Refusal, Reply, check_fields, route

GPUS = 2


class FakeNimbus(FakeCloud):
    type = "nimbus"
    prefix = "/v1"
    starting, running = "booting", "running"

    def __init__(self, folder, hosts):
        super().__init__(
            folder,
            {
                "big": Product("NVIDIA H100 80GB HBM3", 2.5, (GPUS,), 80, ("north",)),
                "small": Product("NVIDIA L4", 0.4, (GPUS,), 24, ("north",)),
            },
        )
        self.unlisted = set()  # ids of machines that bill, but that the listing does not have yet
        self._hosts = hosts
        self._addresses = {}

    def error(self, status, message, code=None):
        return Reply(status, {"message": message, "code": code})

    @route("GET", "/sizes")
    def offers(self, call):
        sizes = [
            {"id": key, "gpu": it.description, "gpus": GPUS, "price": GPUS * it.per_gpu_hour}
            | {"in_stock": it.in_stock}
            for key, it in self.products.items()
        ]
        return _page(sizes, call)

    @route("GET", "/vms")
    def list_machines(self, call):
        return _page([self._record(it) for it in self.machines.values() if it.id not in self.unlisted], call)

    @route("POST", "/vms")
    def launch(self, call):
        fields = {"name": str, "size": str, "count": int, "tags": dict, "ssh_key": str}
        check_fields(body := call.body, fields, {}, lambda message: Refusal(422, message))
        if not self.products[body["size"]].in_stock:
            raise Refusal(409, "try another size", "no_capacity")
        rented = [self.rent(body, body["size"], GPUS, "north") for _ in range(body["count"])]
        for machine in rented:
            address = self._addresses[machine.id] = f"192.0.2.{len(self._addresses) + 1}"
            self._hosts.start_vm(address, GPUS).authorize(body["ssh_key"])
        return {"ids": [machine.id for machine in rented]}

    @route("POST", "/vms/*/reboot")
    def reboot(self, call, machine_id):
        self.find(machine_id)
        return Reply(204)

    @route("DELETE", "/vms/*")
    def terminate(self, call, machine_id):
        del self.machines[self.find(machine_id).id]
        return Reply(204)

    def _record(self, machine):
        return {
            "id": machine.id,
            "name": machine.name,
            "state": machine.status,
            "ip": self._addresses.get(machine.id),
            "gpu": self.products[machine.product].description,
            "gpus": machine.gpus,
            "price": machine.per_hour,
            "created": machine.created_at.isoformat(),
            "tags": machine.request.get("tags", {}),
        }


def _page(records, call):
    """One record to a page."""
    after = [
        record
        for record in sorted(records, key=lambda it: it["id"])
        if record["id"] > call.query.get("after", "")
    ]
    return {"items": after[:1], "next": after[0]["id"] if after[1:] else None}
