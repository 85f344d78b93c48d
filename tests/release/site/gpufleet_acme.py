"""A plugin written for the first release. Users have such plugins, so never update it to a newer API.

Each provider's source is one JSON file: its rows by key, and the names of the faults to act out.
"""

import json
import threading
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path

import msgspec

from gpufleet.providers import api

_WRITING = threading.Lock()  # Teardowns run in parallel.


class AcmeSettings(api.Settings, frozen=True, kw_only=True):
    source: Path
    rate: float = 2.0  # per GPU-hour


class _Acme(api.Provider[AcmeSettings]):
    def account(self):
        return "acme-account"

    def read(self):
        return json.loads(self.settings.source.read_text())

    @contextmanager
    def changing(self):
        with _WRITING:
            source = self.read()
            yield source["rows"]
            api.write_private_file(self.settings.source, json.dumps(source).encode())

    def has_fault(self, name):
        return name in self.read()["faults"]

    def plan(self, task, offer, launch_id):
        variables = api.job_environment(task, launch_id=launch_id, provider=self.name, region=offer.region)
        request = {
            "task": msgspec.to_builtins(task, enc_hook=str),
            "variables": sorted(variables),
            "secrets": dict(task.secrets),
        }
        return api.Plan(task=task, offer=offer, launch_id=launch_id, request=request)

    def create(self, plan, **row):
        key = f"key-{plan.task.name}"
        with self.changing() as rows:
            rows[key] = {
                "name": plan.task.name,
                "launch_id": plan.launch_id,
                "command": api.job_command(plan.task),
                **row,
            }
        return key

    def logs(self, job, replica, options, deadline):
        lines = [b"started\n", f"rank {replica.rank} of {job.name}\n".encode()]
        yield from lines if options.tail is None else lines[len(lines) - options.tail :]

    def teardown_notes(self, target):
        return ["Its disk is wiped."]

    def terminate(self, target, deadline):
        if not self.has_fault("ignores teardowns"):
            with self.changing() as rows:
                rows.pop(target.key, None)
        return []


class Cloud(_Acme):
    """Sells machines, each of which runs one job."""

    queues = False

    def inventory(self, deadline):
        if self.has_fault("down"):
            raise api.ProviderError("Acme is down", "Try again later.")
        if self.has_fault("hangs"):
            self.settings.source.with_suffix(".asked").touch()
            deadline.sleep(600)
        rows = {} if self.has_fault("lists nothing") else self.read()["rows"]
        return api.Inventory(
            nodes=[self._node(key, row) for key, row in rows.items()],
            jobs=[self._job(key, row) for key, row in rows.items() if row.get("job")],
            credit=api.Credit(balance=5000.0, spend_per_hour=2.0),
        )

    def _node(self, key, row):
        running = row["status"] == "ready"
        return api.Node(
            provider=self.name,
            key=key,
            name=row["name"],
            status=row["status"],
            raw_status=row["status"].upper(),
            gpu_model=api.canonical_name("NVIDIA L40S"),
            cards=api.cards(used=1) if running else api.cards(unavailable=1),
            rented=True,
            cost_per_hour=self.settings.rate if running else 0.25,
            cost_source="billed",
            instance_type="small",
            region=row.get("region", "moon-1"),
            address="acme.invalid",
            launch_id=row.get("launch_id"),
            actions=frozenset({"terminate", "shell", "stop" if running else "start"}),
        )

    def _job(self, key, row):
        status, gpus = row["job"], int(row["job"] == "running" and row["status"] == "ready")
        return api.Job(
            provider=self.name,
            key=key,
            name=row["name"],
            kind="Process",
            status=status,
            gpus=1,
            replicas=(api.Replica(name="main", status=status, node=api.node_id(self.name, key), gpus=gpus),),
            launch_id=row.get("launch_id"),
            actions=frozenset({"logs"}),
        )

    def offers(self, deadline, gpus=None):
        if self.has_fault("down"):
            raise api.ProviderError("Acme is down")
        return [
            api.Offer(
                provider=self.name,
                key="small",
                gpu_model="L40S",
                gpus=1,
                region=region,
                price_per_hour=self.settings.rate * factor,
                available=True,
                stock="high",
                gpu_memory_gib=48.0,
                cpus=16.0,
                memory_gib=128.0,
            )
            for region, factor in (("moon-0", 0.5), ("moon-1", 1), ("moon-2", 2))
        ]

    def submit(self, plan, deadline):
        if self.has_fault("refuses"):
            raise api.Rejected("Acme refuses")
        if plan.offer.region == "moon-0" and self.has_fault("sells out"):
            raise api.NoCapacity("moon-0 has just sold out")
        key = self.create(plan, status="ready", region=plan.offer.region)
        if self.has_fault("loses answers"):
            raise api.Uncertain("Acme did not answer")
        return api.Launched(kind="node", key=key, name=plan.task.name)

    def hand_over(self, plan, launched, bundle, progress, deadline):
        progress("Starting the job", 0.5)
        with self.changing() as rows:
            rows[launched.key] |= {"job": "running", "uploaded": bool(bundle and bundle.stat().st_size)}

    def readings(self, nodes, deadline):
        now, rows = datetime.now(UTC), self.read()["rows"]
        for node in nodes:
            row = rows.get(node.key, {})
            for minutes in range(row.get("measured_minutes", 0), 0, -1):
                yield api.Reading(node=node.id, index=0, load=0.0, at=now - timedelta(minutes=minutes))
            yield api.Reading(
                node=node.id,
                index=0,
                load=row.get("load", 90.0),
                memory_gib=48.0,
                memory_used_gib=12.0,
                temperature_c=60.0,
                power_w=200.0,
            )

    def stop_notes(self, node):
        return ["Its disk still bills."]

    def start_price(self, node, deadline):
        return self.settings.rate

    def stop(self, node, deadline):
        with self.changing() as rows:
            rows[node.key]["status"] = "stopped"
        if self.has_fault("loses answers"):
            raise api.Uncertain("Acme did not answer")

    def start(self, node, deadline):
        with self.changing() as rows:
            rows[node.key]["status"] = "ready"

    def shell(self, target, replica):
        return 42

    def describe(self, target, deadline):
        return api.Details(facts=[api.Fact(label="Rack", value="r7")])

    def checks(self, deadline):
        yield api.Check(outcome="ok", finding="Acme knows this account")


class Hosts(_Acme):
    """Owns two nodes of eight cards, and refuses a job that does not fit."""

    queues = False

    def inventory(self, deadline):
        rows = self.read()["rows"]
        return api.Inventory(
            nodes=[self._node(name, rows) for name in ("n0", "n1")],
            jobs=[self._job(key, row) for key, row in rows.items()],
            quotas=[api.Quota(namespace="ml", name="gpus", resource="gpu", limit=32.0, used=8.0)],
        )

    def _node(self, name, rows):
        holders = [
            api.job_id(self.name, key)
            for key, row in rows.items()
            if name in row["on"]
            for _ in range(row["gpus"])
        ]
        return api.Node(
            provider=self.name,
            key=name,
            name=name,
            gpu_model="H100-SXM",
            cards=tuple(
                api.Gpu(index=index, state="used", jobs=(holders[index],), load=50.0)
                if index < len(holders)
                else api.Gpu(index=index, state="free")
                for index in range(8)
            ),
            cost_per_hour=8 * self.settings.rate,
            cost_source="rate",
        )

    def _job(self, key, row):
        status = "running" if row["on"] else "queued"
        return api.Job(
            provider=self.name,
            key=key,
            name=row["name"],
            kind="Job",
            status=status,
            namespace="ml",
            owner="ada",
            gpus=row["gpus"] * max(1, len(row["on"])),
            replicas=tuple(
                api.Replica(
                    name=f"{key}-{rank}",
                    rank=rank,
                    status=status,
                    node=api.node_id(self.name, node),
                    hostname=node,
                    gpus=row["gpus"],
                )
                for rank, node in enumerate(row["on"])
            ),
            created_at=datetime(2026, 1, 1, tzinfo=UTC),
            launch_id=row.get("launch_id"),
            lease_expires_at=row.get("ends") and datetime.fromisoformat(row["ends"]),
            enforces_own_lease=self.queues,
            actions=frozenset({"logs", "terminate"}),
        )

    def submit(self, plan, deadline):
        gpus, nodes = int(plan.task.gpus), plan.task.nodes
        free = [node.key for node in self.inventory(deadline).nodes if node.counts.free >= gpus]
        key = self.create(plan, gpus=gpus, on=free[:nodes] if len(free) >= nodes else [])
        return api.Launched(kind="job", key=key, name=plan.task.name)

    def remains(self, target, deadline):
        return "it still runs" if target.key in self.read()["rows"] else None


class Cluster(Hosts):
    """The same nodes behind a scheduler, which queues jobs, ends them on time and reports changes."""

    queues = True
    refresh_seconds = 3600  # so that only `watch` can bring a change

    def watch(self, deadline):
        while True:
            yield self.inventory(deadline)
            deadline.sleep(0.1)

    def set_lease(self, job, expires_at, deadline):
        with self.changing() as rows:
            rows[job.key]["ends"] = expires_at and expires_at.isoformat()


class Rack(api.Provider):
    """Has no settings, and only lists."""

    def inventory(self, deadline):
        shared = {"provider": self.name, "gpu_model": "A100-80GB"}
        slices = (api.Slice(name="1g.10gb", total=7, used=2),)
        broken = (api.Gpu(index=0, state="unavailable", fault="XID 79"), api.Gpu(index=1, state="unknown"))
        return api.Inventory(
            nodes=[
                api.Node(key="sliced", name="sliced", cards=api.cards(used=1), slices=slices, **shared),
                api.Node(key="broken", name="broken", cards=broken, **shared),
                api.Node(key="uncounted", name="uncounted", cards=None, reason="no driver", **shared),
            ]
        )


def charge_a_project(task):
    if task.name == "free":
        return None
    if "PROJECT" not in task.env:
        raise api.Rejected("The task has no project", "Set PROJECT.")
    return msgspec.structs.replace(task, labels={**task.labels, "project": task.env["PROJECT"]})


def _discover(search):
    source = Path.home() / "acme.json"
    return {"found": AcmeSettings(source=source)} if source.exists() else {}


cloud = api.Plugin(
    provider="gpufleet_acme:Cloud",
    settings=AcmeSettings,
    discover=_discover,
    looks_for="~/acme.json",
    aliases=("acme",),
)
cluster = api.Plugin(provider="gpufleet_acme:Cluster", settings=AcmeSettings)
hosts = api.Plugin(provider="gpufleet_acme:Hosts", settings=AcmeSettings)
