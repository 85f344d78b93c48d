"""Vast's API, as its CLI (vastai 1.9.1) uses it. `test_cli.py` runs that CLI against this."""

import json
import operator
import random
import secrets
import time
from functools import partial

from tests.fakes.cloud import FakeVmCloud, Product
from tests.fakes.guest import Guest
from tests.fakes.limits import Bucket
from tests.fakes.server import Refusal, Reply, check_fields, route

H100, RTX_4090 = "H100 SXM", "RTX 4090"
STORAGE_COST = 0.18  # per GB and month
BID_SHARE = 0.4  # of the price on demand
LARGEST_DISK = 500

invalid = partial(Refusal, 400, code="invalid_args")

_COMPARISONS = {
    "eq": operator.eq,
    "neq": operator.ne,
    "gte": operator.ge,
    "gt": operator.gt,
    "lte": operator.le,
    "lt": operator.lt,
}
_LAUNCH_FIELDS = {
    **dict.fromkeys(("label", "runtype", "onstart", "image_login"), str),
    **dict.fromkeys(("cancel_unavail", "force", "python_utf8", "lang_utf8", "use_jupyter_lab"), bool),
    "env": dict,
    "price": float,
    "disk": float,
}


class FakeVast(FakeVmCloud):
    type = "vast"
    starting, running = "loading", "running"

    def __init__(self, folder):
        products = {
            H100: Product(H100, 2.25, (1, 8), 80, ("US",)),
            RTX_4090: Product(RTX_4090, 0.35, (1, 2), 24, ("SE", "US")),
        }
        super().__init__(folder, products)
        self.unverified = set()  # products
        self.taken = set()  # ids of offers
        self.leaves_contracts = False  # a launch on a taken offer makes a stopped instance all the same
        self.shows_label_to_guests = True
        self.quick_timers = False
        self.credit, self.volumes = 5000.0, []
        self._first_id = random.randrange(10**6, 10**8)
        self._instance_keys, self._guests = {}, {}

    def published_limit(self):
        return Bucket(3, burst=10)

    def error(self, status, message, code=None):
        return Reply(status, {"success": False, "error": code or "server_error", "msg": message})

    def new_id(self):
        return str(self._first_id + next(self._numbers))

    def check_access(self, call):
        key = call.headers.get("Authorization", "").removeprefix("Bearer ")
        if (
            key not in (self.api_key, *self.other_keys, *self._instance_keys)
            and call.operation != "gpu_names"
        ):
            raise Refusal(401, "Invalid user key", "auth_error")
        self.finish_booting()

    def boot(self, machine):
        super().boot(machine)
        if self._host and machine.request.get("onstart") and machine.id not in self._guests:
            key = next(key for key, own in self._instance_keys.items() if own == machine.id)
            variables = {"CONTAINER_ID": machine.id, "CONTAINER_API_KEY": key, "OF_THE_IMAGE": "it's set"}
            script = machine.request["onstart"]
            self._guests[machine.id] = Guest(self._host, script, variables, quick=self.quick_timers)

    def outbid(self, machine):
        self._halt(machine)
        machine.overrides |= {"intended_status": "running", "min_bid": machine.per_hour * 2}

    def close(self):
        for guest in self._guests.values():
            guest.stop()
        super().close()

    @route("GET", "/api/v1/instances/")
    def list_machines(self, call):
        if json.loads(call.query.get("select_filters", "{}")) or int(call.query.get("limit", 25)) > 25:
            raise invalid("no filters here, and limit is at most 25")
        records = [*(self._record(it) for it in self.machines.values()), *self.odd_records]
        after = call.query.get("after_token", "0,0").split(",")
        # A token names the last row, so that a machine which ends between two pages hides no other.
        start = sum(int(it.id) <= int(after[0]) for it in self.machines.values()) + int(after[1])
        end = start + int(call.query.get("limit", 25))
        ids = list(self.machines)
        token = f"{ids[:end][-1] if ids else 0},{max(0, end - len(ids))}" if end < len(records) else None
        return {"success": True, "instances": records[start:end], "next_token": token}

    @route("GET", "/api/v0/instances/*/")
    def get_machine(self, call, machine_id):
        machine = self.machines.get(machine_id)
        return {"instances": machine and self._record(machine)}

    @route("GET", "/guest/*")
    def guest_reads(self, call, machine_id):
        reply = self.get_machine(call, machine_id)
        if reply["instances"] and not self.shows_label_to_guests:
            del reply["instances"]["label"]
        return reply

    @route("DELETE", "/guest/*")
    def guest_ends(self, call, machine_id):
        return self.terminate(call, machine_id)

    @route("POST", "/api/v0/bundles/")
    def offers(self, call):
        query = dict(call.body)
        kind, disk, limit = query.pop("type"), float(query.pop("allocated_storage")), query.pop("limit", 64)
        if kind not in ("on-demand", "bid", "reserved"):
            raise invalid("unknown type")
        order, found = query.pop("order", []), [it for it in self._asks(disk).values() if it["rentable"]]
        for field, tests in query.items():
            if field not in next(iter(self._asks(disk).values())) or not tests.keys() <= _COMPARISONS.keys():
                raise invalid(f"cannot search by {field}")
            for name, value in tests.items():  # The CLI sends some numbers as text.
                found = [it for it in found if _COMPARISONS[name](it[field], _like(it[field], value))]
        for field, direction in reversed(order):
            found.sort(key=operator.itemgetter(field), reverse=direction == "desc")
        return {"offers": found[:limit]}

    @route("PUT", "/api/v0/asks/*/")
    def launch(self, call, ask_id):
        body = {key: value for key, value in call.body.items() if value is not None}
        check_fields(body, {"client_id": str, "image": str}, _LAUNCH_FIELDS, invalid)
        if len(body.get("label", "")) > 1024 or len(body.get("onstart", "")) > 4048:
            raise invalid("label or onstart is too long")
        if not set(body.get("runtype", "ssh").split()) <= {"ssh", "ssh_direc", "ssh_proxy", "args"}:
            raise invalid("unknown runtype")
        ask = self._asks(body.get("disk", 10)).get(int(ask_id))
        if ask is None or not (ask["rentable"] or self.leaves_contracts or not body.get("cancel_unavail")):
            raise Refusal(
                410, f"error 410/3907: no_such_ask Instance type {ask_id} is not available", "invalid_args"
            )
        if body.get("price", ask["min_bid"]) < ask["min_bid"] or body.get("disk", 10) > ask["disk_space"]:
            raise Refusal(400, "the bid is too low, or the disk too large", "invalid_price")
        machine = self.rent(body, ask["gpu_name"], ask["num_gpus"], ask["geolocation"][-2:])
        machine.name = body.get("label")
        machine.per_hour = body.get("price", ask["dph_base"]) + _disk_price(body.get("disk", 10))
        self._instance_keys[key := secrets.token_hex(16)] = machine.id
        if not ask["rentable"]:
            machine.status = "stopped"
        return {"success": ask["rentable"], "new_contract": int(machine.id), "instance_api_key": key}

    @route("PUT", "/api/v0/instances/*/")
    def change(self, call, machine_id):
        check_fields(call.body, {}, {"state": str, "label": str}, invalid)
        machine, state = self._instance(machine_id), call.body.get("state")
        if state not in (None, "stopped", "running") or len(call.body.get("label", "")) > 1024:
            raise invalid("bad state or label")
        machine.name = call.body.get("label", machine.name)
        if state:
            machine.overrides.pop("intended_status", None)
            self._halt(machine)
            machine.status = "stopped" if state == "stopped" else self.starting
        return {"success": True}

    @route("DELETE", "/api/v0/instances/*/")
    def terminate(self, call, machine_id):
        check_fields(call.body, {}, {}, invalid)
        self._halt(self._instance(machine_id))
        del self.machines[machine_id]
        return {"success": True}

    @route("POST", "/api/v0/instances/*/ssh/")
    def add_key(self, call, machine_id):
        check_fields(call.body, {"ssh_key": str}, {}, invalid)
        self._instance(machine_id)
        self.ssh_keys[call.body["ssh_key"]] = call.body["ssh_key"]
        self.install_key(call.body["ssh_key"])
        return {"success": True, "msg": "SSH key added to instance."}

    @route("GET", "/api/v0/users/current")
    def user(self, call):
        return {
            "id": 7,
            "credit": self.credit,
            "balance": 0,
            "api_key": self.api_key,
            "email": "team@example.com",
        }

    @route("GET", "/api/v0/volumes")
    def list_volumes(self, call):
        if call.query != {"owner": "me", "type": "all_volume"}:
            raise invalid("owner and type are required")
        return {"volumes": self.volumes}

    @route("GET", "/api/v0/gpu_names/unique/")
    def gpu_names(self, call):
        return {"success": True, "gpu_names": list(self.products)}

    def _find(self, call):
        """A container's own key opens only its instance."""
        own = self._instance_keys.get(call.headers.get("Authorization", "").removeprefix("Bearer "))
        if own is None:
            return super()._find(call)
        handlers = {"GET": FakeVast.guest_reads, "DELETE": FakeVast.guest_ends}
        return handlers.get(call.method) if call.path == f"/api/v0/instances/{own}/" else None, [own]

    def _halt(self, machine):
        machine.status = "stopped"
        if guest := self._guests.pop(machine.id, None):
            guest.stop()

    def _instance(self, machine_id):
        if machine_id not in self.machines:
            raise Refusal(404, f"Instance {machine_id} not found", "no_such_instance")
        return self.machines[machine_id]

    def _asks(self, disk):
        kinds = [
            (name, product, gpus, region)
            for name, product in self.products.items()
            for gpus in product.sizes
            for region in product.regions
        ]
        return {
            key: {
                "id": key,
                **self._hardware(name, gpus, region),
                "dph_base": product.per_gpu_hour * gpus,
                "dph_total": product.per_gpu_hour * gpus + _disk_price(disk),
                "min_bid": round(product.per_gpu_hour * gpus * BID_SHARE, 4),
                "disk_space": float(LARGEST_DISK),
                "verified": name not in self.unverified,
                "verification": "unverified" if name in self.unverified else "verified",
                "external": False,
                "rentable": product.in_stock and key not in self.taken,
                "rented": False,
                "duration": 30 * 86400.0,
                "score": 1.0,
            }
            for key, (name, product, gpus, region) in enumerate(kinds, 900)
        }

    def _hardware(self, product, gpus, region):
        return {
            "gpu_name": product,
            "num_gpus": gpus,
            "gpu_ram": self.products[product].memory_gb * 1024,
            "geolocation": f"Somewhere, {region}",
            "cpu_cores": 128,
            "cpu_cores_effective": 16.0 * gpus,
            "cpu_ram": 1024 * 1024,
            "cuda_max_good": 13.0,
            "storage_cost": STORAGE_COST,
        }

    def _record(self, machine):
        disk, is_up = machine.request.get("disk", 40.0), machine.status == self.running
        return {
            "id": int(machine.id),
            "label": machine.name,
            **self._hardware(machine.product, machine.gpus, machine.region),
            "actual_status": machine.status,
            "intended_status": "stopped" if machine.status == "stopped" else "running",
            "status_msg": None,
            "is_bid": "price" in machine.request,
            "dph_total": machine.per_hour,
            "dph_base": machine.per_hour - _disk_price(disk),
            "min_bid": machine.per_hour * BID_SHARE / 2,
            "disk_space": disk,
            "gpu_util": 0.97,
            "start_date": machine.created_at.timestamp(),
            "end_date": time.time() // 86400 * 86400 + 30 * 86400,
            "image_uuid": machine.request.get("image", "example/image"),
            "image_runtype": machine.request.get("runtype", "ssh_proxy"),
            "extra_env": [["HF_TOKEN", "hf_of_its_owner"]],
            "onstart": machine.request.get("onstart", "echo password-in-onstart"),
            "jupyter_token": "jupyter-token-of-the-machine",
            "public_ipaddr": f"{self.ssh_host}\n",
            "ssh_host": self.ssh_host,
            "ssh_port": self.ssh_port,
            **(
                {"ports": {"22/tcp": [{"HostIp": "0.0.0.0", "HostPort": str(self.ssh_port)}]}}
                if is_up
                else {}
            ),
        } | machine.overrides


def _disk_price(size):
    return size * STORAGE_COST / 720


def _like(field, value):
    return float(value) if type(field) in (int, float) else value
