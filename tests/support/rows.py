"""Records for tests of the views and the screen, with everything but the point of the test filled in."""

from datetime import UTC, datetime

import msgspec

from gpufleet.model import (
    CardHistory,
    Job,
    Node,
    Offer,
    Problem,
    ProviderState,
    Replica,
    Snapshot,
    Trace,
    cards,
    job_id,
)
from gpufleet.views import TABS
from gpufleet.views.context import ViewContext
from gpufleet.views.sorting import SortedRows

NOW = datetime(2026, 3, 1, 12, tzinfo=UTC)


def node(name, *, used=0, free=8, holder=None, load=None, provider="prod", **more):
    """`holder` is the name of the job on its used cards, and `load` is theirs."""
    jobs = (job_id(provider, holder),) if holder else ()
    installed = tuple(
        msgspec.structs.replace(card, jobs=jobs, load=load) if card.state == "used" else card
        for card in cards(used=used, free=free, memory_gib=80)
    )
    return Node(
        provider=provider, key=name, name=name, **{"gpu_model": "H100-SXM", "cards": installed, **more}
    )


def job(name, on=(), provider="prod", **more):
    """It holds the used cards of the nodes that it is `on`."""
    replicas = tuple(
        Replica(name=f"{name}-{rank}", rank=rank, status="running", node=host.id, gpus=host.counts.used)
        for rank, host in enumerate(on)
    )
    usual = {"kind": "Job", "status": "running", "gpus": sum(it.gpus for it in replicas) or 1}
    return Job(provider=provider, key=name, name=name, **{"replicas": replicas, **usual, **more})


def offer(model, price, gpus=1, provider="cloud", **more):
    usual = {"key": f"{gpus}x{model}", "available": True}
    return Offer(provider=provider, gpu_model=model, gpus=gpus, price_per_hour=price, **{**usual, **more})


def problem(subject, kind="idle", **more):
    usual = {"message": f"It is {kind}.", "summary": kind, "provider": subject.provider}
    usual["waste"] = {(subject.id,): more["cost_per_hour"]} if more.get("cost_per_hour") else {}
    return Problem(
        kind=kind, key=f"{kind}/{subject.id}", subject=subject.id, name=subject.name, **{**usual, **more}
    )


def history(loads):
    """Readings that end now."""

    def trace(step):
        last = int(NOW.timestamp()) // step
        return Trace(step_seconds=step, last_step=last, load=bytes(loads), memory=bytes(loads))

    return CardHistory(recent=trace(30), long=trace(300))


def snapshot(nodes=(), jobs=(), **more):
    names = dict.fromkeys(row.provider for row in (*nodes, *jobs))
    providers = [ProviderState(name=name, type="test", status="ok", as_of=NOW) for name in names]
    return Snapshot(taken_at=NOW, nodes=nodes, jobs=jobs, **{"providers": providers, **more})


def select_rows(view, fleet, filter_text="", *, show_all=False, sort=None):
    """`view` is a registered view's name."""
    table = SortedRows(TABS[view].load(), sort)
    table.update(ViewContext(fleet, filter_text, show_all))
    return table.rows
