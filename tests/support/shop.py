"""A vendor in memory, as a plugin: it rents several machines in one call, and has actions of its own."""

import math

from msgspec.structs import replace

from gpufleet.sdk import ActionSpec, Inventory, Launched, Plan, Plugin, Pool, Provider, Settings
from tests.support.rows import node, offer

ACTIONS = frozenset({"terminate", "reboot", "scrap", "undeclared"})


class Account:
    """`fault` is raised by the next call, after it has taken effect. `hidden` machines are not listed yet."""

    def __init__(self):
        self.machines, self.hidden, self.calls, self.fault = {}, set(), [], None

    def add(self, key, **fields):
        usual = {"used": 8, "free": 0, "rented": True, "cost_per_hour": 20.0, "actions": ACTIONS}
        self.machines[key] = node(key, provider="shop", **usual | fields)

    def answer(self, *call):
        self.calls.append(call)
        fault, self.fault = self.fault, None
        if fault:
            raise fault


account = Account()


class Shop(Provider):
    def inventory(self, deadline):
        listed = [machine for key, machine in account.machines.items() if key not in account.hidden]
        return Inventory(nodes=listed, pools=[Pool(payment="rented", max_nodes=math.inf)])

    def offers(self, deadline, gpus=None):
        return [offer("H100-SXM", 20.0, 8, provider="shop")]

    def plan(self, task, offer, launch_id):
        return Plan(task=task, offer=offer, launch_id=launch_id, request={})

    def submit(self, plan, deadline):
        keys = [f"{plan.task.name}-{rank}" for rank in range(plan.task.nodes)]
        for key in keys:
            account.add(key, launch_id=plan.launch_id)
        account.answer("submit", len(keys))
        first, *others = (Launched(kind="node", key=key, name=key) for key in keys)
        return replace(first, siblings=tuple(others))

    def teardown_notes(self, target):
        return []

    def terminate(self, target, deadline):
        account.machines.pop(target.key, None)
        account.answer("terminate", target.key)


plugin = Plugin(
    provider=f"{__name__}:Shop",
    settings=Settings,
    discover=lambda search: {"shop": Settings()},
    actions=[
        ActionSpec(
            name="reboot",
            help="reboot 100% of a machine",
            run=lambda shop, call: account.answer("reboot", call.target.key),
            rows="node",
            notes=lambda shop, machine: ["Its disk stays."],
        ),
        ActionSpec(
            name="scrap",
            help="end a machine and its disk",
            run=lambda shop, call: shop.terminate(call.target, call.deadline),
            removes=True,
        ),
    ],
)
