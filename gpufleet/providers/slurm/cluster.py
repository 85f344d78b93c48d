"""The cluster at one moment, from one round trip."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import starmap

from gpufleet.providers.slurm import SlurmSettings, notation, records
from gpufleet.providers.slurm.commands import Reply, source
from gpufleet.providers.slurm.holdings import Holdings
from gpufleet.providers.slurm.limits import RunningJobs
from gpufleet.providers.slurm.nodes import NodeState, node_states
from gpufleet.providers.slurm.records import JobRecord, NodeRecord, Partition, Reservation
from gpufleet.providers.slurm.site import QOS_COLUMNS, USER_COLUMNS, Site
from gpufleet.sdk.ssh.connection import assignments

# With more jobs, `scontrol -d show job` costs the controller three times as much as all the rest.
MOST_JOBS_DETAILED = 2500


@dataclass(frozen=True)
class Cluster:
    settings: SlurmSettings
    site: Site
    now: int  # by the login node's clock
    partitions: Mapping[str, Partition]
    reservations: Sequence[Reservation]
    nodes: Mapping[str, NodeState]
    nodes_hidden: bool
    jobs: Sequence[JobRecord]
    holdings: Holdings

    @cached_property
    def running(self) -> RunningJobs:
        return RunningJobs(self.jobs, self.partitions.values())

    @property
    def runtime(self) -> str | None:
        """For images."""
        return self.settings.runtime or (self.site.runtimes[0] if self.site.runtimes else None)

    @property
    def folder(self) -> str:
        """Of the launched jobs. One home folder may serve several clusters."""
        root = self.settings.job_folder
        return f"{(self.site.home + root[1:] if root[0] == '~' else root).rstrip('/')}/{self.site.cluster}"


def listing_script(mark: str, *, with_site: bool, with_ended: bool) -> str:
    """It follows `ended.script`."""
    return assignments(
        node_format=records.format_of(records.NODE_COLUMNS, mark),
        job_format=records.format_of(records.JOB_COLUMNS, mark),
        most_detailed=MOST_JOBS_DETAILED,
        user_columns=USER_COLUMNS,
        qos_columns=QOS_COLUMNS,
        with_site="yes" * with_site,
        with_ended="yes" * with_ended,
    ) + source("list")


def read_cluster(reply: Reply, mark: str, site: Site, settings: SlurmSettings) -> Cluster:
    def visible(name: str) -> str:
        """PrivateData turns a listing into an error."""
        return "" if "permission" in (reply.error(name) or "") else reply.require(name)

    partitions = records.read_partitions(visible("partitions"), reply.text("shown"))
    reservations = records.read_reservations(visible("reservations"))
    jobs = list(starmap(JobRecord, records.rows_in(reply.require("jobs"), mark, records.JOB_COLUMNS)))
    listed = starmap(NodeRecord, records.rows_in(visible("nodes"), mark, records.NODE_COLUMNS))
    nodes = node_states(listed, jobs, partitions, reservations, site, settings)
    return Cluster(
        settings,
        site,
        notation.count(reply.text("now").strip()),
        partitions,
        reservations,
        nodes,
        not nodes and bool(reply.error("nodes") or site.hides("nodes") or site.hides("partitions")),
        jobs,
        Holdings(jobs, nodes, records.read_allocations(reply.text("allocations"))),
    )
