"""Listing a cluster: when to ask for what, and the rows that come of it."""

import secrets
import threading
import time
from collections.abc import Mapping, Sequence
from typing import TypeVar
from urllib.parse import quote

from msgspec.structs import replace

from gpufleet.providers.slurm import SlurmSettings, commands, ended, notation
from gpufleet.providers.slurm.cluster import Cluster, listing_script, read_cluster
from gpufleet.providers.slurm.jobs import JobRows, grouped
from gpufleet.providers.slurm.nodes import NodeRows
from gpufleet.providers.slurm.own_jobs import DAY, OwnJobs
from gpufleet.providers.slurm.queues import pools_of, queues_of
from gpufleet.providers.slurm.records import NONE, JobRecord
from gpufleet.providers.slurm.site import Site, read_site
from gpufleet.sdk import Deadline, Folders, Inventory, Job, Node, Target
from gpufleet.sdk.ssh.connection import Connection

SITE_SECONDS = 300  # between two readings of the configuration and the accounts
STALE_SECONDS = 90

RowT = TypeVar("RowT", Node, Job)


def new_mark() -> str:
    """It ends each field. A digit or a dot at its start would be read as a width."""
    return f"<{secrets.token_hex(4)}>"


class Lister:
    def __init__(
        self, provider: str, settings: SlurmSettings, folders: Folders, connection: Connection
    ) -> None:
        self._provider, self._settings, self._connection = provider, settings, connection
        self._folders, self._own_jobs = folders, dict[str, OwnJobs]()
        self.cluster: Cluster | None = None
        self.rows: Mapping[str, Target] = {}  # by id
        self._turn = threading.Lock()
        self._latest: tuple[float, Inventory] | None = None  # with when it was asked for
        self._site_read_at = -float("inf")
        self._whole_arrays: set[str] = set()
        self._first_submitted: Mapping[str, str] = {}

    @property
    def site(self) -> Site:
        """As last listed. Before that it is empty."""
        return self.cluster.site if self.cluster else Site()

    def inventory(self, deadline: Deadline, newer_than: float | None = None) -> Inventory:
        """One call at a time. Those who waited for it share the next."""
        wanted_at = time.monotonic() if newer_than is None else newer_than
        while not self._turn.acquire(timeout=deadline.remaining(0.1)):
            deadline.check("an earlier listing")
        try:
            if self._latest is None or self._latest[0] < wanted_at:
                self._latest = time.monotonic(), self._list(deadline)
            return self._latest[1]
        finally:
            self._turn.release()

    def current(self, deadline: Deadline) -> Cluster:
        """As the fleet last listed it, unless that was long ago."""
        if self._latest is None or time.monotonic() - self._latest[0] > STALE_SECONDS:
            self.inventory(deadline, time.monotonic() - STALE_SECONDS)
        assert self.cluster is not None
        return self.cluster

    def own_jobs(self, site: Site) -> OwnJobs:
        """One home folder may serve several clusters."""
        name = quote(f"{site.login}@{site.cluster}", safe="@")
        if name not in self._own_jobs:
            self._own_jobs[name] = OwnJobs(self._folders.state / name)
        return self._own_jobs[name]

    def recall(self, name: str, deadline: Deadline) -> bool:
        cluster = self.current(deadline)
        return self.own_jobs(cluster.site).recall(name, self._ask_for_ended(cluster, name, deadline))

    def _list(self, deadline: Deadline) -> Inventory:
        mark, is_due = new_mark(), time.monotonic() - self._site_read_at > SITE_SECONDS
        text = ended.script(mark, self._settings) + listing_script(mark, with_site=is_due, with_ended=is_due)
        reply = commands.run(self._connection, text, deadline)
        site = read_site(reply, self.site) if is_due else self.site
        cluster = read_cluster(reply, mark, site, self._settings)
        own, known = [job for job in cluster.jobs if job.user == site.login], self.own_jobs(site)
        if is_due:
            reply.require("config")
            past = ended.read_ended(reply, mark, cluster)
            self._site_read_at = time.monotonic()
        else:
            past = self._ask_for_ended(cluster, "", deadline) if known.any_vanished(own) else []
        gone = known.merge(own, past, cluster.now)
        if earlier := self._earlier_tasks(cluster, [*own, *gone], deadline):
            gone = known.merge(own, earlier, cluster.now)
        inventory = self._rows(cluster, _without_copied_launches([*cluster.jobs, *gone]))
        rows: list[Target] = [*inventory.nodes, *inventory.jobs]
        self.cluster, self.rows = cluster, {row.id: row for row in rows}
        return inventory

    def _earlier_tasks(
        self, cluster: Cluster, own: Sequence[JobRecord], deadline: Deadline
    ) -> list[JobRecord]:
        """The outcome of an array that ran for days depends on tasks that ended before the last one."""
        arrays = grouped(it for it in own if it.tasks != NONE) if cluster.site.keeps_accounts else {}
        due = [
            key
            for key, parts in arrays.items()
            if key not in self._whole_arrays and all(it.finished for it in parts)
            if cluster.now - notation.count(parts[0].submitted) > DAY
        ]
        found = self._ask_for_ended(cluster, ",".join(due), deadline) if due else []
        self._whole_arrays.update(due)
        return found

    def _ask_for_ended(self, cluster: Cluster, name: str, deadline: Deadline) -> list[JobRecord]:
        mark = new_mark()
        reply = commands.run(
            self._connection, f"{ended.script(mark, self._settings, name)}ended; :", deadline
        )
        return ended.read_ended(reply, mark, cluster)

    def _rows(self, cluster: Cluster, records: Sequence[JobRecord]) -> Inventory:
        groups = grouped(records)
        for key, submitted in self.own_jobs(cluster.site).dismissed().items():
            parts = groups.get(key, ())
            if all(it.finished for it in parts) and any(
                notation.count(it.submitted) <= submitted for it in parts
            ):
                del groups[key]
        # A requeue moves the time of submission, by which the fleet tells two jobs of one id apart.
        first = self._first_submitted
        self._first_submitted = {key: first.get(key) or parts[0].submitted for key, parts in groups.items()}
        job_rows = JobRows(self._provider, cluster, self._first_submitted)
        jobs = [job_rows.row(key, parts) for key, parts in groups.items()]
        holders: dict[str, dict[int, list[str]]] = {}
        for job in jobs:
            for seat in (replica.handle for replica in job.replicas if replica.gpus and replica.node):
                for unit in seat.holding.units:
                    if job.id not in (ids := holders.setdefault(seat.node, {}).setdefault(unit, [])):
                        ids.append(job.id)
        node_rows = NodeRows(self._provider, cluster.site, cluster.partitions, self._settings)
        nodes = [node_rows.row(state, holders.get(name, {})) for name, state in cluster.nodes.items()]
        return Inventory(
            nodes=self._reusing(nodes),
            jobs=self._reusing(jobs),
            pools=pools_of(cluster),
            queues=queues_of(cluster),
            nodes_hidden=cluster.nodes_hidden,
            login=cluster.site.login or None,
            reuses_names=True,
        )

    def _reusing(self, rows: list[RowT]) -> list[RowT]:
        """The fleet works only on the records that are new."""
        known = self.rows.get
        return [old if isinstance(old := known(row.id), type(row)) and old == row else row for row in rows]


def _without_copied_launches(records: list[JobRecord]) -> list[JobRecord]:
    """Anyone can submit a job from a launch's folder. The first one is the launch."""
    launched = sorted((notation.count(it.id), place) for place, it in enumerate(records) if it.launch_id)
    seen = set()
    for _, place in launched:
        record = records[place]
        if record.launch_id in seen:
            records[place] = replace(record, work_dir=f"{record.work_dir}/")
        seen.add(record.launch_id)
    return records
