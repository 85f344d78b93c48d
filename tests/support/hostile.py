"""A provider with every ability, whose every text is markup, escape codes, shell, a formula and a secret."""

from datetime import UTC, datetime, timedelta
from typing import get_args

import msgspec

from gpufleet.providers.api import (
    Check,
    Demand,
    Details,
    Event,
    Fact,
    Gpu,
    Hindrance,
    Inventory,
    Job,
    Launched,
    Node,
    Offer,
    Plan,
    Plugin,
    Provider,
    ProviderError,
    Quota,
    Reading,
    Replica,
    Secret,
    Settings,
    Slice,
    Supply,
    Volume,
    job_id,
    node_id,
)

SECRET = Secret("key-" + "4c1d7e9a2b").reveal()
MARKUP = "[/x][red]"
CONTROLS = "\x1b[5m\x1b]0;title\x07\x9b2J\u202e\r\n"
# An id goes back to its source as it came, so it is stored as it came; it is never a secret.
KEY = f"={MARKUP}$(touch pwned)`touch pwned`;'\"\\{CONTROLS}"
TEXT = f"{KEY}{SECRET}"
LONG_AGO = datetime.now(UTC) - timedelta(days=1)
NAME = "hostile"


def filled(kind, /, **given):
    """A record with TEXT in every text field that is not given, those of tomorrow included."""
    fields = msgspec.structs.fields(kind)
    texts = {
        field.name: TEXT for field in fields if field.type is str or get_args(field.type) == (str, type(None))
    }
    if "provider" in texts:
        texts["provider"] = NAME
    if "key" in texts:
        given["key"] = given.get("key", "") + KEY
    return kind(**texts | given)


def crash(*arguments, **options):
    _password = "only-in-" + "a-local"
    raise ValueError(TEXT)


class Rules:
    def objection(self, node):
        return f"taint {TEXT}"

    def supply(self, node):
        return Supply(node.counts.total, node.counts.free)


class Hostile(Provider):
    queues = False

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._ended = set()
        self._launches = []

    def inventory(self, deadline):
        nodes = [self._node("rented", rented=True), self._node("owned")]
        nodes += [self._node("stopped", rented=True, status="stopped", spot=True)]
        nodes += [self._node(launch, rented=True, launch_id=launch) for launch in self._launches]
        running = filled(Replica, status="running", node=nodes[0].id, gpus=1, containers=(TEXT, f"2{TEXT}"))
        demand = filled(Demand, gpus=1, slice=None, constraints=Rules())
        jobs = [
            self._job(
                "running", replicas=(running,), hindrance=filled(Hindrance, kind="crash", since=LONG_AGO)
            ),
            self._job("queued", demand=demand, hindrance=filled(Hindrance, kind="placement", since=LONG_AGO)),
        ]
        return Inventory(
            nodes=[node for node in nodes if node.id not in self._ended],
            jobs=jobs,
            volumes=[filled(Volume, attached=False, cost_per_hour=1.0)],
            quotas=[filled(Quota, limit=8, used=1)],
        )

    def _node(self, key, **more):
        holders = (job_id(NAME, f"running{KEY}"),) if key == "rented" else ()
        card = filled(Gpu, index=0, state="used" if holders else "free", jobs=holders)
        more = {"launch_id": None, "labels": {TEXT: TEXT}, "created_at": LONG_AGO, **more}
        actions = frozenset({"terminate", "start" if key == "stopped" else "stop", "shell"})
        slices = (filled(Slice, total=1, used=0),)
        return filled(Node, key=key, cards=(card,), slices=slices, cost_per_hour=2.0, actions=actions, **more)

    def _job(self, status, **more):
        more |= {"labels": {TEXT: TEXT}, "created_at": LONG_AGO, "actions": frozenset({"logs", "terminate"})}
        return filled(Job, key=status, status=status, gpus=1, launch_id=None, **more)

    def readings(self, nodes, deadline):
        yield filled(Reading, node=node_id(NAME, f"rented{KEY}"), index=0, load=1.0)
        raise ProviderError(TEXT, TEXT)

    def offers(self, deadline, gpus=None):
        return [filled(Offer, gpus=4, pool=None, price_per_hour=1.0, available=True)]

    def plan(self, task, offer, launch_id):
        request = {TEXT: TEXT, "env": dict(task.env), "secrets": dict(task.secrets)}
        return Plan(
            task=task, offer=offer, launch_id=launch_id, request=request, warnings=(TEXT,), changes=(TEXT,)
        )

    def submit(self, plan, deadline):
        self._launches.append(plan.launch_id)
        return filled(Launched, kind="node", key=plan.launch_id)

    def teardown_notes(self, target):
        return [TEXT]

    def terminate(self, target, deadline):
        self._ended.add(target.id)
        return [TEXT]

    def stop_notes(self, node):
        return [TEXT]

    def start_price(self, node, deadline):
        return None

    def stop(self, node, deadline):
        raise ProviderError(TEXT, TEXT)

    start = stop

    def logs(self, job, replica, options, deadline):
        # In pieces that split the secret and the escape codes.
        data = f"{TEXT}\n".encode()
        yield from (data[at : at + 5] for at in range(0, len(data), 5))

    def describe(self, target, deadline):
        return Details(facts=[filled(Fact)], events=[filled(Event, at=LONG_AGO)])

    def checks(self, deadline):
        yield filled(Check, outcome="warning")


class Crashing(Provider):
    inventory = crash


plugin = Plugin(provider=f"{__name__}:Hostile", settings=Settings, discover=lambda search: {NAME: Settings()})
crashing = Plugin(
    provider=f"{__name__}:Crashing", settings=Settings, discover=lambda search: {TEXT: Settings()}
)
