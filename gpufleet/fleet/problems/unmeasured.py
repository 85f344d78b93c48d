"""What cannot be judged idle or busy, costs that cannot be read, and rights that a login lacks."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from gpufleet.fleet.problems.finding import Evidence, sentence
from gpufleet.fleet.problems.idle import seconds_since_reading
from gpufleet.model import NO_SAMPLE, LoadTurns, Node, Problem, ProviderState, Snapshot
from gpufleet.text import counted
from gpufleet.units import brief_duration, dollars

MOST_NAMED = 20
SELDOM_READINGS = 3  # low ones in a row, each too long after the last


def find_unmeasured(evidence: Evidence) -> Iterator[Problem]:
    snapshot, gap = evidence.snapshot, evidence.config.idle.longest_gap_seconds
    for provider in snapshot.providers:
        turns = snapshot.load_turns.get(provider.name)
        if turns is None or provider.status not in ("ok", "partial"):
            continue
        reasons: dict[str, list[Node]] = {}
        for node in snapshot.nodes.where(_is_rented_and_running):
            if node.provider == provider.name and (why := _why_not(node, provider, turns, evidence)):
                reasons.setdefault(why, []).append(node)
        if reasons:
            yield _of_machines(provider, reasons, snapshot, gap)
        elif provider.load_error and any(
            it.provider == provider.name for it in snapshot.nodes.where(_is_unread)
        ):
            yield _problem(
                provider, f"Idleness cannot be judged: {provider.load_error}", "load cannot be read"
            )


def find_denied(evidence: Evidence) -> Iterator[Problem]:
    for provider in evidence.snapshot.providers:
        if provider.denied:
            yield _problem(provider, provider.denied, "a right is missing", kind="access")


def find_uncounted(evidence: Evidence) -> Iterator[Problem]:
    for provider in evidence.snapshot.providers:
        if provider.uncounted:
            yield _problem(provider, provider.uncounted, "some costs cannot be read", kind="uncounted")


def _is_rented_and_running(node: Node) -> bool:
    return not node.takes_jobs and node.status == "ready" and node.counts.used > 0


def _is_unread(node: Node) -> bool:
    return node.takes_jobs and bool(node.cards) and node.status != "down" and node.load is None


def _why_not(node: Node, provider: ProviderState, turns: LoadTurns, evidence: Evidence) -> str | None:
    snapshot, idle = evidence.snapshot, evidence.config.idle
    past = snapshot.history.get((node.id, 0))
    if node.load is None and seconds_since_reading(past, snapshot.taken_at) > idle.longest_gap_seconds:
        if provider.load_error:
            return provider.load_error
        if node.id in turns.silent:
            return "No reading comes. A VM is read over SSH, so it must accept your key and have nvidia-smi"
        if turns.behind:
            return "The rate limit or the time allowed leaves too few turns, and the costliest go first"
        return None
    if past and node.load is not None and node.load < idle.load_percent:
        steps = [place for place, load in enumerate(past.long.load) if load != NO_SAMPLE][-SELDOM_READINGS:]
        apart = [(later - earlier) * past.long.step_seconds for earlier, later in pairwise(steps)]
        are_low = all(past.long.load[place] < idle.load_percent for place in steps)
        if len(steps) == SELDOM_READINGS and are_low and min(apart) > idle.longest_gap_seconds:
            return (
                "Load is low, but read too seldom. Keep a dashboard open, or run `gpufleet --once` from cron"
            )
    return None


def _of_machines(
    provider: ProviderState, reasons: dict[str, list[Node]], snapshot: Snapshot, gap: float
) -> Problem:
    nodes = sorted((it for some in reasons.values() for it in some), key=lambda it: -(it.cost_per_hour or 0))
    cost = sum(node.cost_per_hour or 0 for node in nodes)
    what = nodes[0].name if len(nodes) == 1 else counted(len(nodes), "machine")
    rent = f" ({dollars(cost)}/h)" if cost else ""
    message = f"Idleness cannot be judged on {what}{rent}. {max(reasons, key=lambda why: len(reasons[why]))}"
    details = [f"It takes a reading at least every {brief_duration(gap)}."]
    details += [
        f"{_names(some)}: {sentence(why)}" if len(reasons) > 1 else _names(some)
        for why, some in reasons.items()
    ]
    return _problem(provider, message, f"{len(nodes)} unmeasured", details)


def _names(nodes: Sequence[Node]) -> str:
    names = [node.name for node in sorted(nodes, key=lambda it: -(it.cost_per_hour or 0))[:MOST_NAMED]]
    return ", ".join(names) + (f" and {len(nodes) - len(names)} more" if len(nodes) > len(names) else "")


def _problem(
    provider: ProviderState, message: str, summary: str, details: Sequence[str] = (), kind: str = "unmeasured"
) -> Problem:
    return Problem(
        kind=kind,
        key=f"{kind}:{provider.name}",
        subject=provider.name,
        name=provider.name,
        provider=provider.name,
        message=sentence(message),
        summary=summary,
        details=tuple(details),
    )
