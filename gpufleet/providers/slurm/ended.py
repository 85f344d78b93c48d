"""The user's jobs that squeue has forgotten, from the accounts or else from their own notes."""

import re
from collections.abc import Iterator

from msgspec.structs import replace

from gpufleet.providers.slurm import SlurmSettings, commands, notation
from gpufleet.providers.slurm.cluster import Cluster
from gpufleet.providers.slurm.commands import Reply
from gpufleet.providers.slurm.records import NONE, JobRecord

KEPT_DAYS = 30
ACCOUNTS_SECONDS = 8

_SWITCHES = {
    *(f"-{letter}" for letter in "HOQWksv"),
    *("--contiguous", "--exclusive", "--get-user-env", "--hold", "--ignore-pbs", "--nice", "--no-kill"),
    *("--no-requeue", "--overcommit", "--oversubscribe", "--parsable", "--propagate", "--quiet", "--reboot"),
    *("--requeue", "--spread-job", "--use-min-nodes", "--verbose", "--wait"),
}
_JOB_ID = re.compile(r"([0-9][0-9,]*)(?:_\[?([0-9][-0-9,:%.]*)\]?|\+([0-9]+))?")


def script(mark: str, settings: SlurmSettings, name: str = "") -> str:
    """It defines `ended`, which looks for the last day's jobs, or for those with these ids or this name."""
    found = _JOB_ID.fullmatch(name)
    return commands.script(
        "ended",
        mark=mark,
        root=settings.job_folder,
        days=KEPT_DAYS if name else 1,
        job=found[1] if found else "",
        job_name="" if found else name,
        accounts_seconds=ACCOUNTS_SECONDS,
    )


def read_ended(reply: Reply, mark: str, cluster: Cluster) -> list[JobRecord]:
    site = cluster.site
    found = (
        _from_notes(reply.text("notes"), site.login, cluster.folder)
        if "notes" in reply
        else _from_accounts(reply.text("ended"), mark)
    )
    own = f"by uid {site.uid}"
    return [replace(it, reason=f"by {site.login}") if it.reason == own else it for it in found if it.finished]


def from_sacct(row: dict[str, str]) -> JobRecord:
    row = {column.lower(): value for column, value in row.items()}
    parts = _JOB_ID.fullmatch(row["jobid"])
    lead, tasks, offset = parts.groups() if parts else (row["jobidraw"], None, None)
    state, _, by = row["state"].partition(" ")
    stdout, stderr = _logs_in(row.get("submitline", ""))
    return JobRecord(
        id=row["jobidraw"],
        array_id=lead,
        tasks=tasks or NONE,
        het_id=lead if offset else NONE,
        het_offset=offset or NONE,
        user=row["user"],
        account=row["account"],
        qos=row["qos"],
        partition=row["partition"],
        state=state,
        reason=by.replace("by ", "by uid "),
        node_list=notation.given(row["nodelist"]) or "",
        node_count=row["nnodes"],
        tres=row["alloctres"] or row.get("reqtres", ""),
        submitted=row.get("submit", ""),
        started=row["start"],
        ends=row["end"],
        time_limit=row["timelimit"],
        exit_code=row["exitcode"],
        work_dir=row.get("workdir", ""),
        stdout=row.get("stdout") or stdout,
        stderr=row.get("stderr") or stderr,
        name=row["jobname"],
    )


def _from_accounts(text: str, mark: str) -> Iterator[JobRecord]:
    """No mark follows a row's last field, which is its number, and a line break."""
    header, _, body = text.partition("\n")
    columns = header.split(mark)
    row = re.escape(mark).join(["(.*?)"] * (len(columns) - 1) + [r"([0-9]+)\n"])
    for values in re.findall(row, body, re.S) if columns[1:] else ():
        yield from_sacct(dict(zip(columns, values, strict=True)))


def _logs_in(command_line: str) -> tuple[str, str]:
    """From sbatch's own options, and not from the script's. The accounts have dropped all quotes."""
    found, words = {}, iter(command_line.split()[1:])
    for word in words:
        if not word.startswith("-") or word.startswith("--wrap"):
            break
        name, _, value = word.partition("=") if word.startswith("--") else (word[:2], "", word[2:])
        found[name] = value or ("" if name in _SWITCHES else next(words, ""))
    return found.get("-o") or found.get("--output", ""), found.get("-e") or found.get("--error", "")


def _from_notes(text: str, login: str, folder: str) -> Iterator[JobRecord]:
    """As shell/job.sh writes them, each after its path."""
    for line in text.splitlines():
        work_dir, _, note = line.rpartition("/ended:1 ")
        if len(fields := note.split(" ", 8)) == 9 and work_dir.replace("//", "/").startswith(f"{folder}/"):
            job, started, ends, code, partition, nodes, node_count, gpus, name = fields
            yield JobRecord(
                id=job,
                user=login,
                partition=partition,
                state="COMPLETED" if code == "0" else "FAILED",
                node_list=nodes,
                node_count=node_count,
                per_node=f"gpu:{gpus}",
                submitted=started,
                started=started,
                ends=ends,
                exit_code=f"{code}:0",
                work_dir=work_dir,
                name=name,
            )
