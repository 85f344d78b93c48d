"""What there is to say about one node, job, offer or provider, as labelled values."""

from collections.abc import Iterator
from datetime import datetime

from gpufleet.model import Job, Node, Offer, ProviderState
from gpufleet.text import counted, plain_name
from gpufleet.units import brief_duration, dollars
from gpufleet.views import figures, jobs, nodes
from gpufleet.views.cells import Cell, cell, joined
from gpufleet.views.context import ViewContext

Facts = Iterator[tuple[str, Cell]]  # A fact with an empty value is left out.

CAUSES = frozenset({"Reason", "Fault", "Held up by"})
_COST_SOURCES = {"billed": "as billed", "rate": "at your rate", "list": "list price", None: None}


def _clock(moment: datetime) -> Cell:
    return cell(f"  {moment.astimezone():%Y-%m-%d %H:%M}", "muted")


def _ago(moment: datetime | None, context: ViewContext) -> Cell:
    return (
        cell(f"{brief_duration((context.now - moment).total_seconds())} ago") + _clock(moment)
        if moment
        else ()
    )


def _cost(per_hour: float | None, source: str | None = None) -> Cell:
    if per_hour is None:
        return figures.UNKNOWN
    rest = (cell(f"{dollars(per_hour * 24)}/day", "muted"), cell(source, "muted"))
    return joined((cell(f"{dollars(per_hour)}/h"), *rest), "  ")


def _status(word: str, raw: str | None) -> Cell:
    other = raw if raw and raw.casefold() != word else None
    return joined((figures.status(word), cell(other, "muted")), "  ")


def _resources(cpus: float | None, memory_gib: float | None) -> Cell:
    memory = None if memory_gib is None else f"{memory_gib:,.0f} GiB"
    return joined((cell(None if cpus is None else counted(round(cpus, 1), "CPU")), cell(memory)), ", ")


def _card_counts(node: Node) -> Cell:
    if not node.cards:
        return figures.UNKNOWN if node.cards is None else cell("none")
    states = zip(figures.CARD_STATES.items(), node.counts[1:], strict=True)
    counts = joined((cell(f"{count} {state}", mark.tone) for (state, mark), count in states if count), ", ")
    return cell(f"{node.counts.total} × {node.gpu_model or '?'}  ") + counts


def node_facts(node: Node, context: ViewContext) -> Facts:
    yield "Status", _status(node.status, node.raw_status)
    yield "Since", _ago(node.status_since, context)
    yield "GPUs", _card_counts(node)
    for kind in node.slices:
        yield "Slices", cell(f"{'?' if kind.used is None else kind.used} of {kind.total} {kind.name} used")
    yield "Load", figures.load(node.load, context, node.counts.used > 0)
    yield "Cost", _cost(node.cost_per_hour, _COST_SOURCES[node.cost_source])
    yield "Lease", nodes.lease_of(node, context)
    yield "Owner", cell(node.owner)
    tenure = "spot" if node.spot else "rented" if node.rented else "owned"
    yield "Provider", cell(node.provider) + cell(f"  {tenure}", "muted")
    yield "Region", cell(node.region)
    yield "Type", cell(node.instance_type)
    yield "Address", cell(node.address)
    yield "Room left", _resources(node.room.cpus, node.room.memory_gib) if node.room else ()
    yield "Created", _ago(node.created_at, context)
    yield "Id", cell(plain_name(node.id), "muted")
    yield "Reason", cell(node.reason)
    yield "Fault", cell(node.fault, "bad")


def job_facts(job: Job, context: ViewContext) -> Facts:
    yield "Status", _status(job.status, job.raw_status)
    yield "Exit code", cell(None if job.exit_code is None else str(job.exit_code))
    model = jobs.model_of(job, context)
    yield "GPUs", figures.number(job.gpus) + cell(f" × {model}" if model else None)
    yield "Load", figures.load(context.snapshot.load_of(job), context) if job.gpus_held else ()
    cost = context.snapshot.cost_of(job)
    yield "Cost", () if cost == 0 else _cost(cost)
    yield "Lease", jobs.lease_of(job, context)
    yield "Owner", cell(job.owner)
    yield "Provider", cell(job.provider)
    yield "Namespace", cell(job.namespace)
    yield "Queue", cell(job.queue)
    yield "Kind", cell(job.kind)
    yield "Created", _ago(job.created_at, context)
    if job.starts_at and (start := figures.expected_start(job, context)):
        yield "Estimate", start + _clock(job.starts_at)
    yield "Started", _ago(job.started_at, context)
    yield "Finished", _ago(job.finished_at, context)
    yield "Id", cell(plain_name(job.id), "muted")
    yield "Image", cell(job.image)
    yield "Reason", cell(job.reason)
    if job.hindrance and job.hindrance.message != job.reason:
        yield "Held up by", cell(job.hindrance.message, "warning")


def offer_facts(offer: Offer, context: ViewContext) -> Facts:
    yield "GPUs", cell(f"{offer.gpus} × {offer.gpu_model or '?'}")
    yield "Price", _cost(offer.price_per_hour)
    yield "Per GPU", cell(f"{dollars(offer.price_per_gpu_hour)}/h")
    yield "Stock", cell(offer.stock or {True: "in stock", False: "sold out", None: "?"}[offer.available])
    yield "Provider", cell(offer.provider)
    yield "Region", cell(offer.region)
    yield "Tier", cell(offer.tier)
    yield "Machine", _resources(offer.cpus, offer.memory_gib)
    yield "Source", cell(offer.source)
    yield "As of", _ago(offer.as_of, context)


def provider_facts(provider: ProviderState, context: ViewContext) -> Facts:
    traits = (provider.type, provider.experimental and "experimental", provider.simulated and "simulated")
    yield "Type", cell(", ".join(trait for trait in traits if trait))
    own = [node for node in context.nodes if node.provider == provider.name]
    held = f"{counted(len(own), 'node')}, {counted(sum(node.counts.total for node in own), 'GPU')}"
    yield "Has", cell(held) if provider.as_of and not provider.nodes_hidden else figures.UNKNOWN
    yield "Last read", _ago(provider.as_of, context) if provider.name in context.stale else ()
    if credit := provider.credit:
        lasts = None if credit.hours_left is None else f"  lasts {brief_duration(credit.hours_left * 3600)}"
        yield "Credit", cell(dollars(credit.balance)) + cell(lasts, "muted")
    for quota in provider.quotas:
        amount = figures.number(quota.used) + cell(" of ") + figures.number(quota.limit)
        yield "Quota", amount + cell(f" {quota.resource}  {quota.namespace}/{quota.name}", "muted")
    yield "Error", cell(provider.error, "bad" if provider.status == "error" else "warning")
    yield "Prices", cell(provider.offers_error, "warning")
    yield "Load", cell(provider.load_error, "warning")
