"""Reasons for waiting that neither a Job nor its pods carry: refused pods, and Kueue's verdict."""

import re
from collections import defaultdict
from datetime import UTC, datetime
from typing import NamedTuple

from gpufleet.providers.kubernetes.objects.events import EventObject
from gpufleet.providers.kubernetes.objects.jobs import KueueWorkloadObject
from gpufleet.sdk import Hindrance

_LONG_AGO = datetime.min.replace(tzinfo=UTC)
_EXCEEDED = re.compile(r"exceeded quota: (\S+), requested: (\S+), used: (\S+), limited: (\S+)")


class Remark(NamedTuple):
    subjects: tuple[str, ...]  # UIDs
    hindrance: Hindrance
    at: datetime | None
    from_kueue: bool


def read_refusal(event: EventObject) -> Remark:
    """For a FailedCreate event. The pod's generated name is cut out, since it changes with every try."""
    message = event.message.partition(" is forbidden: ")[2] or event.message
    over_quota = "exceeded quota" in message or "failed quota" in message
    hindrance = Hindrance(
        kind="quota" if over_quota else "admission",
        message=_in_plain_words(message) if over_quota else f"its pods are refused: {message}",
    )
    return Remark((event.involved_object.uid,), hindrance, event.last_seen, from_kueue=False)


def _in_plain_words(refusal: str) -> str:
    if (found := _EXCEEDED.fullmatch(refusal)) is None:
        return refusal
    asked, used, limits = (dict(re.findall(r"([^,=]+)=([^,]+)", amounts)) for amounts in found.groups()[1:])
    return "; ".join(
        f"{found[1]} allows {limit} {name.removeprefix('requests.')}, "
        f"has {used.get(name, '?')} in use, and is asked for {asked.get(name, '?')} more"
        for name, limit in limits.items()
    )


def read_kueue_verdict(workload: KueueWorkloadObject) -> Remark | None:
    verdict = workload.status.condition("QuotaReserved", "False") or workload.status.condition(
        "Admitted", "False"
    )
    if verdict is None or not verdict.message:
        return None
    since = verdict.last_transition_time
    hindrance = Hindrance(kind="admission", message=f"Kueue: {verdict.message}", since=since)
    return Remark(tuple(owner.uid for owner in workload.metadata.owner_references), hindrance, since, True)


class Remarks:
    def __init__(self) -> None:
        self._by_uid: dict[str, Remark] = {}
        self._by_subject: defaultdict[str, dict[str, Remark]] = defaultdict(dict)

    def set(self, uid: str, remark: Remark | None) -> list[str]:
        """Store or, with None, forget a remark. Returns the subjects that this changes."""
        old = self._by_uid.pop(uid, None)
        for subject in old.subjects if old else ():
            self._by_subject[subject].pop(uid, None)
            if not self._by_subject[subject]:
                del self._by_subject[subject]
        if remark:
            self._by_uid[uid] = remark
            for subject in remark.subjects:
                self._by_subject[subject][uid] = remark
        return [subject for one in (old, remark) if one for subject in one.subjects]

    def latest(self, subject: str, *, from_kueue: bool) -> Hindrance | None:
        remarks = [one for one in self._by_subject.get(subject, {}).values() if one.from_kueue == from_kueue]
        return max(remarks, key=lambda one: one.at or _LONG_AGO).hindrance if remarks else None
