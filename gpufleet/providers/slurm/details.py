"""What `describe` and `doctor` add. The listing has it all, so neither asks Slurm about a row."""

import shlex
from collections.abc import Iterator, Sequence

import msgspec

from gpufleet.providers.slurm import notation
from gpufleet.providers.slurm.cluster import Cluster
from gpufleet.providers.slurm.logs import log_path
from gpufleet.providers.slurm.nodes import NodeState, describe_reservation
from gpufleet.providers.slurm.records import JOB_COLUMNS, NODE_COLUMNS, JobRecord
from gpufleet.sdk import Check, Deadline, Details, Fact, Node, Replica, Target
from gpufleet.sdk.ssh.connection import Connection
from gpufleet.sdk.text import counted, exact_duration


def describe(target: Target) -> Details:
    facts = _of_node(target.handle) if isinstance(target, Node) else _of_job(target.handle)
    return Details(facts=[Fact(label=label, value=value) for label, value in facts if notation.given(value)])


def manifest(target: Target, replica: Replica | None) -> object:
    """Under the names that sinfo and squeue take for their fields."""
    if isinstance(target, Node):
        fields = dict(
            zip(NODE_COLUMNS.split(","), msgspec.structs.astuple(target.handle.record), strict=True)
        )
        return fields | {"Partition": ",".join(target.pools)}
    records = [replica.handle.record] if replica else target.handle
    found = [
        {
            name: it
            for name, it in zip(JOB_COLUMNS.split(","), msgspec.structs.astuple(record), strict=True)
            if notation.given(it)
        }
        for record in records
    ]
    return found[0] if len(found) == 1 else {"jobs": found}


def _of_node(state: NodeState) -> Iterator[tuple[str, str]]:
    record = state.record
    yield "Partitions", ", ".join(state.partitions)
    yield "GRES", record.gres
    yield "GRES in use", record.gres_used if state.layout.units else ""
    yield "CPUs", f"{state.cpus - state.cpus_free} of {state.cpus} in use"
    yield "Drained by", record.reason_by if state.is_drained else ""
    yield from (("Reservation", describe_reservation(it)) for it in state.reservations)


def _of_job(parts: Sequence[JobRecord]) -> Iterator[tuple[str, str]]:
    record = next((it for it in parts if not it.finished), parts[0])
    limit, is_waiting = notation.seconds(record.time_limit), record.status == "queued"
    yield "Job id", record.key
    yield "Time limit", exact_duration(limit) if limit else ""
    yield "Slurm's reason", record.reason if is_waiting else ""
    yield "Priority", record.priority if is_waiting else ""
    yield "Depends on", record.dependency
    yield "Constraint", record.features
    yield "TRES", record.tres
    yield "Folder", record.work_dir
    yield "Log", log_path(record) if record.nodes else record.stdout
    if record.stderr != record.stdout and notation.given(record.stderr):
        yield "Errors", log_path(record, errors=True) if record.nodes else record.stderr


def checks(cluster: Cluster, connection: Connection, deadline: Deadline) -> Iterator[Check]:
    site = cluster.site
    version = site.config.get("SLURM_VERSION", "")
    found = f"Slurm {version}, cluster {site.cluster}, as {site.login}" + (
        " (an operator)" * site.is_operator
    )
    yield Check(
        outcome="ok",
        finding=f"{found}: {counted(len(cluster.nodes), 'node')}, {counted(len(cluster.jobs), 'job')}",
    )
    if site.version < (21, 8):
        yield Check(outcome="warning", finding="Before Slurm 21.08, a shell in a job does not get its GPUs")
    usable = [name for name, it in cluster.partitions.items() if not site.why_closed(it)]
    if usable:
        yield Check(outcome="ok", finding=f"You may submit to {', '.join(usable)}")
    elif cluster.partitions:
        yield Check(outcome="failed", finding="Every partition is closed to you", fix="See `--view queues`.")
    if hidden := [it for it in ("jobs", "nodes", "partitions", "reservations") if site.hides(it)]:
        yield Check(outcome="warning", finding=f"The site hides {' and '.join(hidden)} that are not yours")
    yield _accounts(cluster)
    unnamed = {
        it.type or "gpu"
        for state in cluster.nodes.values()
        for it in state.layout.units
        if not (it.model or it.slice)
    }
    if unnamed:
        fix = "Name them by a feature of their nodes in `models`, as {volta: V100}."
        yield Check(
            outcome="warning", finding="Some GPUs have no type, and no feature names their model", fix=fix
        )
    runtime = cluster.runtime or "none"
    yield Check(
        outcome="ok", finding="Tasks run without images" if runtime == "none" else f"Images run in {runtime}"
    )
    nearest = f'folder={shlex.quote(cluster.folder)}; until [ -e "$folder/" ]; do folder=${{folder%/*}}; done'
    if connection.run(f'{nearest}; [ -w "$folder/" ] || echo no', deadline).strip():
        yield Check(
            outcome="failed", finding=f"You cannot write to {cluster.folder}", fix="Set `job_folder`."
        )
    else:
        yield Check(outcome="ok", finding=f"Launched jobs go in {cluster.folder}, which every node must see")


def _accounts(cluster: Cluster) -> Check:
    site = cluster.site
    if site.accounts_error:
        return Check(outcome="warning", finding=f"The accounts cannot be read: {site.accounts_error}")
    if not site.keeps_accounts:
        return Check(
            outcome="ok", finding="It keeps no accounts, so only jobs that gpufleet saw are found later"
        )
    own = sorted({it.account for it in site.associations or ()})
    if (account := cluster.settings.account) and account.lower() not in own:
        return Check(
            outcome="failed", finding=f"You are not in the account {account}", fix=f"Yours: {', '.join(own)}."
        )
    if not site.has("AccountingStorageTRES", "gres/gpu"):
        fix = "An administrator can add gres/gpu to AccountingStorageTRES."
        return Check(
            outcome="warning", finding="Its accounts count no GPUs, so `usage` is not filled in", fix=fix
        )
    return Check(outcome="ok", finding=f"Your accounts: {', '.join(own) or 'none'}")
