"""Usage and events from the accounts, for the time in which gpufleet was not watching."""

from collections import Counter
from collections.abc import Iterator
from datetime import datetime

from gpufleet.providers.slurm import commands, notation
from gpufleet.providers.slurm.cluster import Cluster
from gpufleet.providers.slurm.ended import from_sacct
from gpufleet.providers.slurm.gres import GPU, model_of, parse, slice_of
from gpufleet.providers.slurm.jobs import ending_of, exit_code_of
from gpufleet.providers.slurm.listing import new_mark
from gpufleet.providers.slurm.records import JobRecord
from gpufleet.sdk import Deadline, NotOffered, ProviderError, job_id
from gpufleet.sdk.accounting import Past, Stint, TimelineEvent
from gpufleet.sdk.catalog import rate_for
from gpufleet.sdk.ssh.connection import Connection
from gpufleet.sdk.text import brief_duration

MOST_TOLD = 2500  # of the user's own jobs, and as many of the others'
# The name comes last, since it may hold line breaks.
_COLUMNS = (
    "JobID,JobIDRaw,UID,User,Account,QOS,Partition,State,NodeList,NNodes,AllocTRES,Start,End,Timelimit,"
    "ExitCode,JobName"
)


def past(
    provider: str,
    connection: Connection,
    cluster: Cluster,
    since: datetime,
    until: datetime,
    deadline: Deadline,
) -> Past:
    site = cluster.site
    if not (site.keeps_accounts and site.has("AccountingStorageTRES", "gres/gpu")):
        raise NotOffered("its accounts count no GPUs")
    mark = new_mark()
    times = {
        name: f"{notation.moment(str(int(at.timestamp()))):%Y-%m-%dT%H:%M:%S}"
        for name, at in (("since", since), ("until", until))
    }
    reply = commands.run(connection, commands.script("past", mark=mark, columns=_COLUMNS, **times), deadline)
    if error := reply.error("past"):
        raise ProviderError(f"sacct failed: {error}")
    lines = (line.split(mark) for line in reply.text("past").split("\n"))
    columns = _COLUMNS.split(",")
    rows = [dict(zip(columns, fields, strict=True)) for fields in lines if len(fields) == len(columns)]
    names = {"uid 0": "root"} | {f"uid {row['UID']}": row["User"] for row in rows}
    jobs = sorted(
        (it for it in map(from_sacct, rows) if notation.epoch(it.started)), key=lambda it: it.started
    )
    told = [
        it
        for is_own in (True, False)
        for it in [job for job in jobs if (job.user == site.login) == is_own][-MOST_TOLD:]
    ]
    return Past(
        stints=[stint for job in jobs for stint in _stints(job, cluster, until)],
        events=[it for job in told for it in _events(provider, job, names) if since <= it.at < until],
    )


def _stints(job: JobRecord, cluster: Cluster, until: datetime) -> Iterator[Stint]:
    started, ended = notation.moment(job.started), notation.moment(job.ends) or until
    labels = {"partition": job.partition, "account": job.account, "qos": job.qos}
    for model, gpus in _by_model(job, cluster).items():
        rate = rate_for(model, cluster.settings.rates)
        if started and gpus > 0:
            yield Stint(
                started_at=started,
                ended_at=ended,
                gpus=gpus,
                gpu_model=model,
                owner=job.user,
                namespace=job.account or None,
                labels={key: value for key, value in labels.items() if value},
                cost_per_hour=None if rate is None else rate * gpus,
            )


def _by_model(job: JobRecord, cluster: Cluster) -> dict[str | None, float]:
    """Whole cards. Where the accounts name no type, they are taken to be as those of the job's nodes."""
    units = Counter(
        it for state in filter(None, map(cluster.nodes.get, job.nodes)) for it in state.layout.units
    )
    typed = {it.type: it.number for it in parse(job.tres) if it.name == GPU and it.type}
    found: Counter[str | None] = Counter()
    for type, number in typed.items():
        if not slice_of(type):
            on_nodes = (unit.model for unit in units if unit.type == type)
            found[next(on_nodes, model_of(type, cluster.settings.models))] += number
    rest = (job.request.total if job.request.name == GPU else 0) - sum(typed.values())
    others = Counter({unit: count for unit, count in units.items() if unit.type not in typed})
    shares: dict[str | None, float] = dict(found)
    for unit, count in others.items():
        if not unit.slice:
            shares[unit.model] = shares.get(unit.model, 0) + rest * count / others.total()
    return shares if others or rest <= 0 else shares | {None: rest}


def _events(provider: str, job: JobRecord, names: dict[str, str]) -> Iterator[TimelineEvent]:
    started, ended = notation.moment(job.started), notation.moment(job.ends)
    gpus = f"{job.request.total}x {job.request.type}" if job.request.type else f"{job.request.total}"

    def event(at: datetime, kind: str, message: str) -> TimelineEvent:
        return TimelineEvent(
            at=at,
            kind=kind,
            subject=job_id(provider, job.key),
            name=job.name if job.label == job.key else f"{job.name} {job.label}",
            provider=provider,
            message=message,
            owner=job.user,
            namespace=job.account or None,
            facts={"GPUs": gpus, "Nodes": job.node_list, "Queue": job.partition},
        )

    if started:
        yield event(started, "job-started", f"It started on {job.node_list}.")
    if not (started and ended):
        return
    after, cause = brief_duration((ended - started).total_seconds()), ending_of(job)
    if job.status == "succeeded":
        yield event(ended, "job-succeeded", f"It succeeded after {after}.")
    elif job.state == "OUT_OF_MEMORY":
        yield event(ended, "job-oom", "It was killed for lack of memory.")
    elif job.status == "failed":
        if name := names.get(job.reason.removeprefix("by ")):
            cause = f"cancelled by {name}"
        yield event(
            ended, "job-failed", f"It failed after {after}: {cause or f'exit code {exit_code_of(job)}'}"
        )
