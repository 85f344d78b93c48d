"""A lease as it is written on a job or a machine whose source has a place for it.

A job's note is JSON. A machine's must fit in a tag, and is read by a shell script and by people:

    until=2027-01-04T18:00:00Z for=i-0abc v=1 at=1799056800.25 by=ana ana@1799085600

`until` may be `never`. Each `NAME@SECONDS` is a backer's own end, and `down=NAME` is a launch's --down.
"""

import json
import math
import re
from datetime import UTC, datetime
from typing import Annotated
from urllib.parse import quote, unquote

import msgspec
from msgspec.structs import replace

from gpufleet.errors import Rejected
from gpufleet.fleet.store.entries import Lease, Scope
from gpufleet.model import Job, Node, Target
from gpufleet.text import plain, plain_name

_Time = Annotated[datetime, msgspec.Meta(tz=True)]
LONGEST_NOTE = 8192
LONGEST_MACHINE_NOTE = 256  # an EC2 tag's value
ENDED_BY_TIMER = "Its lease had ended. If its own timer tore it down, nothing of its job was saved"

_MACHINE_NOTE = re.compile(r"until=(never|[0-9-]{10}T[0-9:]{8}Z) for=(\S+) v=([0-9]{1,4})((?: .*)?)")


class _Note(msgspec.Struct, frozen=True, kw_only=True):
    version: int = 1
    covers: str  # so that a copy of the object inherits no lease
    at: _Time
    expires_at: _Time | None
    actor: str | None
    backers: dict[str, _Time]


class _MachineNote(_Note, frozen=True, kw_only=True):
    launcher: str | None  # only with --down
    has_outputs: bool


def as_note(lease: Lease, target: Target) -> str:
    if isinstance(target, Node):
        return machine_note(lease, target.key)
    note = _Note(
        covers=_identity(target),
        at=lease.at,
        expires_at=lease.expires_at,
        actor=lease.actor,
        backers=dict(lease.backers),
    )
    return json.dumps(msgspec.to_builtins(note), separators=(",", ":"))


def machine_note(lease: Lease, covers: str) -> str:
    """`covers` is the machine's key, or its launch id while it has none yet."""
    ends = lease.expires_at and datetime.fromtimestamp(_seconds(lease.expires_at), UTC)
    words = [
        f"until={ends:%Y-%m-%dT%H:%M:%SZ}" if ends else "until=never",
        f"for={_word(covers)} v=1 at={lease.at.timestamp():.6f}",
        *([f"by={_word(lease.actor)}"] if lease.actor else []),
        *([f"down={_word(lease.launcher or '')}", *["outputs=1"] * lease.has_outputs] if lease.down else []),
    ]
    # The actor goes first. A backer for whom there is no room only stops enforcing it.
    for name, own_end in sorted(lease.backers, key=lambda it: it[0] != lease.actor):
        longer = [*words, f"{_word(name)}@{_seconds(own_end)}"]
        words = longer if name == lease.actor or len(" ".join(longer)) <= LONGEST_MACHINE_NOTE else words
    if len(note := " ".join(words)) > LONGEST_MACHINE_NOTE:
        raise Rejected("Your name is too long to write on a machine's lease", "Set a shorter `team.user`.")
    return note


def carried_lease(target: Target, text: str | None, scope: Scope, user: str) -> Lease | None:
    is_node = isinstance(target, Node)
    note = _of_machine(text or "") if is_node else _of_job(text or "")
    own = (_identity(target),) if isinstance(target, Job) else (target.key, target.launch_id)
    if note is None or note.version != 1 or note.covers not in own:
        return None
    lease = Lease(
        id=target.id,
        provider=target.provider,
        account=scope.account,
        namespace=scope.namespace,
        name=plain_name(target.name),
        at=note.at,
        rented=is_node,
        expires_at=note.expires_at,
        launch_id=target.launch_id,
        target_created_at=None
        if isinstance(target, Node) and target.created_at_estimated
        else target.created_at,
        hosts=target.nodes if isinstance(target, Job) else (),
        actor=note.actor and plain(note.actor),
        backers=tuple(note.backers.items()),
    )
    if isinstance(note, _MachineNote) and note.launcher is not None:
        lease = replace(lease, down=True, launcher=note.launcher, has_outputs=note.has_outputs)
    return as_carried(lease, user)


def as_carried(lease: Lease, user: str) -> Lease:
    return replace(lease, carried=True, foreign=user not in dict(lease.backers), store="", serial=0)


def is_same_order(one: Lease, other: Lease) -> bool:
    """A machine's note has its end in whole seconds, and that may be edited in the vendor's console."""
    first, second = (it.expires_at and _seconds(it.expires_at) for it in (one, other))
    return one.at == other.at and first == second


def is_garbled(node: Node) -> bool:
    return node.lease_note is not None and _of_machine(node.lease_note) is None


def _of_job(text: str) -> _Note | None:
    try:
        return msgspec.json.decode(text[:LONGEST_NOTE], type=_Note)
    except (ValueError, RecursionError):
        return None


def _of_machine(text: str) -> _MachineNote | None:
    if not (found := _MACHINE_NOTE.fullmatch(text[:LONGEST_NOTE])):
        return None
    words = found[4].split()
    fields = {name: unquote(value) for name, mark, value in (it.partition("=") for it in words) if mark}
    backers = (it.partition("@") for it in words if "@" in it and "=" not in it)
    try:
        return _MachineNote(
            version=int(found[3]),
            covers=unquote(found[2]),
            at=datetime.fromtimestamp(float(fields.get("at", 0)), UTC),
            expires_at=None if found[1] == "never" else datetime.fromisoformat(found[1]),
            actor=fields.get("by"),
            backers={unquote(name): datetime.fromtimestamp(int(end), UTC) for name, _, end in backers},
            launcher=fields.get("down"),
            has_outputs="outputs" in fields,
        )
    except (ValueError, OverflowError, OSError):
        return None


def _identity(job: Job) -> str:
    born = round(job.created_at.timestamp()) if job.created_at else ""
    return job.launch_id if job.launch_id and job.launch_id in job.key else f"{job.key}@{born}"


def _seconds(moment: datetime) -> int:
    return math.ceil(moment.timestamp())


def _word(text: str) -> str:
    return quote(text, safe="", errors="replace")
