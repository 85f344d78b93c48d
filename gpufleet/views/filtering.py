"""The filter language: `h100`, `provider:prod status:ready,cordoned`, `name:llama-*`, `!text`.

A row must match every term. A bare word may be anywhere in its text; a key's value must be the whole field.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import cache, cached_property
from typing import Any

from gpufleet.catalogs import gpus
from gpufleet.errors import UsageError
from gpufleet.model import Gpu, Job, Node, Offer, Problem, Snapshot, Target, shown_by_default
from gpufleet.views.memo import per_record

KEYS = (
    *("name", "provider", "status", "gpu", "card", "owner", "namespace"),
    *("node", "job", "kind", "region", "tier", "label", "problem"),
)
_ALIASES = {"model": "gpu", "ns": "namespace", "user": "owner", "state": "status"}
_TERM = re.compile(r'(!?)(?:([A-Za-z_]+):)?((?:"[^"]*"?|[^\s"])*)')

Fields = Mapping[str, Callable[[Any], Iterable[str | None]]]


def _labels(target: Target) -> list[str]:
    return [*target.labels, *(f"{name}={value}" for name, value in target.labels.items())]


@per_record
def _models(node: Node) -> tuple[str | None, ...]:
    return tuple({node.gpu_model, *(card.model for card in node.cards or ())})


_NODE: Fields = {
    "name": lambda node: (node.name, node.id),
    "node": lambda node: (node.name, node.id),
    "provider": lambda node: (node.provider,),
    "status": lambda node: (node.status, node.raw_status),
    "gpu": _models,
    "card": lambda node: {card.state for card in node.cards or ()},
    "owner": lambda node: (node.owner,),
    "region": lambda node: (node.region,),
    "tier": lambda node: ("spot" if node.spot else "on-demand" if node.rented else "owned",),
    "label": _labels,
}
_JOB: Fields = {
    "name": lambda job: (job.name, job.id),
    "job": lambda job: (job.name, job.id),
    "provider": lambda job: (job.provider,),
    "status": lambda job: (job.status, job.raw_status),
    "gpu": lambda job: (job.gpu_model,),
    "owner": lambda job: (job.owner,),
    "namespace": lambda job: (job.namespace,),
    "kind": lambda job: (job.kind,),
    "label": _labels,
}
_OFFER: Fields = {
    "name": lambda offer: (offer.key,),
    "provider": lambda offer: (offer.provider,),
    "status": lambda offer: ({True: "available", False: "sold-out", None: "unknown"}[offer.available],),
    "gpu": lambda offer: (offer.gpu_model,),
    "region": lambda offer: (offer.region,),
    "tier": lambda offer: (offer.tier,),
}
_PROBLEM: Fields = {
    "name": lambda problem: (problem.name,),
    "provider": lambda problem: (problem.provider,),
    "owner": lambda problem: (problem.owner,),
    "kind": lambda problem: (problem.kind,),
    "problem": lambda problem: (problem.kind,),
}
# A node is also found by these keys of the jobs on it, and a job by these of its nodes. None is a bare word.
_NODE_BY_JOB = (None, "owner", "namespace", "job")
_JOB_BY_NODE = (None, "gpu", "node", "region", "tier")


def _haystack(*fields: str | None) -> str:
    return "\n".join(filter(None, fields)).casefold()


@per_record
def _node_text(node: Node) -> str:
    place = (node.provider, node.region, node.address, node.instance_type)
    return _haystack(node.name, node.status, node.owner, *place, *_models(node))


@per_record
def _job_text(job: Job) -> str:
    return _haystack(job.name, job.status, job.owner, job.provider, job.namespace, job.kind, job.gpu_model)


class Term:
    """One word of a filter. The `finds_` methods look at a record's own fields, and ignore `negated`."""

    def __init__(self, key: str | None, value: str, *, negated: bool) -> None:
        self.key, self.value, self.negated = key, value.casefold(), negated
        self._choices = [choice for choice in self.value.split(",") if choice]
        self.accepts = cache(self._accepts)  # Thousands of rows share a few values.

    def _accepts(self, field: str | None) -> bool:
        if not field:
            return False
        if self.key is None:
            return self.value in field.casefold()
        return any(self._is(choice, field) for choice in self._choices)

    def _is(self, choice: str, field: str) -> bool:
        if "*" in choice:
            return fnmatchcase(field.casefold(), choice.replace("[", "[[]").replace("?", "[?]"))
        return choice == field.casefold() or (self.key == "gpu" and gpus.matches(choice, field))

    def _finds(self, records: Iterable[Any], fields: Fields, text: Callable[[Any], str]) -> list[Any]:
        if self.key is None:
            return [record for record in records if self.value in text(record)]
        if self.key not in fields:
            return []
        field, accepts = fields[self.key], self.accepts
        return [record for record in records if any(map(accepts, field(record)))]

    def finds_nodes(self, nodes: Iterable[Node]) -> list[Node]:
        return self._finds(nodes, _NODE, _node_text)

    def finds_jobs(self, jobs: Iterable[Job]) -> list[Job]:
        return self._finds(jobs, _JOB, _job_text)

    def finds_offers(self, offers: Iterable[Offer]) -> list[Offer]:
        return self._finds(
            offers, _OFFER, lambda it: _haystack(it.provider, it.gpu_model, it.region, it.tier, it.stock)
        )

    def finds_problems(self, problems: Iterable[Problem]) -> list[Problem]:
        return self._finds(
            problems, _PROBLEM, lambda it: _haystack(it.kind, it.name, it.provider, it.owner, it.summary)
        )


def parse_filter(text: str) -> list[Term]:
    """A term with no value yet, as in `provider:`, is left out: it is still being typed."""
    terms = []
    for negation, written_key, value in _TERM.findall(text):
        key = _ALIASES.get(written_key.lower(), written_key.lower()) or None
        if key and key not in KEYS:
            fix = f'Use {", ".join(KEYS)}; or put text that has a colon in "quotes".'
            raise UsageError(f"Unknown filter key {written_key!r}", fix)
        value = value.replace('"', "")
        if value.strip(",") if key else value:
            terms.append(Term(key, value, negated=bool(negation)))
    return terms


class _Hits:
    """What one term finds in a snapshot, directly or through a related record."""

    def __init__(self, term: Term, snapshot: Snapshot) -> None:
        self.term, self._snapshot = term, snapshot

    @cached_property
    def _troubled(self) -> set[str]:
        if self.term.key not in (None, "problem"):
            return set()
        return {problem.subject for problem in self._snapshot.problems if self.term.accepts(problem.kind)}

    @cached_property
    def _own_nodes(self) -> set[str]:
        return {node.id for node in self.term.finds_nodes(self._snapshot.nodes)}

    @cached_property
    def _own_jobs(self) -> list[Job]:
        return self.term.finds_jobs(self._snapshot.jobs)

    @cached_property
    def _holders(self) -> list[Job]:
        jobs = self._own_jobs if self.term.key in _NODE_BY_JOB else []
        return [job for job in jobs if job.gpus != 0 and not job.finished]

    @cached_property
    def nodes(self) -> set[str]:
        return self._own_nodes | self._troubled | {node for job in self._holders for node in job.nodes}

    @cached_property
    def jobs(self) -> set[str]:
        found = {job.id for job in self._own_jobs} | self._troubled
        if self.term.key in _JOB_BY_NODE and (nodes := self._own_nodes):
            found.update(job.id for job in self._snapshot.jobs if not nodes.isdisjoint(job.nodes))
        return found

    @cached_property
    def problems(self) -> set[str]:
        problems = self._snapshot.problems
        found = {problem.key for problem in self.term.finds_problems(problems)}
        if self.term.key != "problem":
            found.update(it.key for it in problems if it.subject in self.nodes or it.subject in self.jobs)
        return found

    @cached_property
    def _lenders(self) -> set[str]:
        return self._own_nodes | self._troubled | {job.id for job in self._holders}

    def has_card(self, node: Node, card: Gpu) -> bool:
        key = self.term.key
        if key == "gpu":
            return self.term.accepts(node.model_of(card))
        if key in (None, "status", "card") and self.term.accepts(card.state):
            return True
        return key != "card" and (node.id in self._lenders or not self._lenders.isdisjoint(card.jobs))


class Selection:
    """The records of a snapshot that pass a filter. Each list is worked out when it is first asked for."""

    def __init__(self, snapshot: Snapshot, filter_text: str = "", show_all: bool = False) -> None:
        self.snapshot, self.filter_text, self.show_all = snapshot, filter_text, show_all
        self._hits = [_Hits(term, snapshot) for term in parse_filter(filter_text)]

    @property
    def filtered(self) -> bool:
        return bool(self._hits)

    def passes(self, fields: Mapping[str, str | None]) -> bool:
        """For a row that is none of the snapshot's own records. `fields` are by key."""
        return all(
            any(term.accepts(value) for key, value in fields.items() if term.key in (None, key))
            != term.negated
            for term in (hits.term for hits in self._hits)
        )

    @cached_property
    def _visible_nodes(self) -> list[Node]:
        return [node for node in self.snapshot.nodes if self.show_all or shown_by_default(node)]

    @cached_property
    def nodes(self) -> list[Node]:
        nodes = self._visible_nodes
        for hits in self._hits:
            nodes = [node for node in nodes if (node.id in hits.nodes) != hits.term.negated]
        return nodes

    @cached_property
    def jobs(self) -> list[Job]:
        jobs = [job for job in self.snapshot.jobs if self.show_all or job.gpus or shown_by_default(job)]
        for hits in self._hits:
            found, negated = hits.jobs, hits.term.negated
            jobs = [job for job in jobs if (job.id in found) != negated]
        return jobs

    @cached_property
    def cards(self) -> list[tuple[Node, Gpu]]:
        cards = [(node, card) for node in self._visible_nodes for card in node.cards or ()]
        for hits in self._hits:
            cards = [pair for pair in cards if hits.has_card(*pair) != hits.term.negated]
        return cards

    @cached_property
    def offers(self) -> list[Offer]:
        offers = list(self.snapshot.offers)
        for term in (hits.term for hits in self._hits):
            found = set(map(id, term.finds_offers(offers)))
            offers = [offer for offer in offers if (id(offer) in found) != term.negated]
        return offers

    @cached_property
    def problems(self) -> list[Problem]:
        problems = list(self.snapshot.problems)
        for hits in self._hits:
            problems = [it for it in problems if (it.key in hits.problems) != hits.term.negated]
        return problems

    @cached_property
    def wasted_per_hour(self) -> float:
        if not self.filtered:
            return self.snapshot.wasted_per_hour
        return min(self.snapshot.wasted_per_hour, sum(it.cost_per_hour or 0 for it in self.problems))


class _Narrowed(Snapshot, frozen=True, kw_only=True, dict=True):
    """Its lists are narrowed and its look-ups are not: a job keeps its cost when its node is filtered out."""

    whole: Snapshot

    @cached_property
    def nodes_by_id(self) -> Mapping[str, Node]:
        return self.whole.nodes_by_id

    @cached_property
    def jobs_by_id(self) -> Mapping[str, Job]:
        return self.whole.jobs_by_id

    def jobs_on(self, node: Node) -> Sequence[Job]:
        return self.whole.jobs_on(node)


def narrow(snapshot: Snapshot, filter_text: str, show_all: bool) -> Snapshot:
    """The snapshot with only what passes the filter, so that rows, totals and problems agree."""
    kept = Selection(snapshot, filter_text, show_all)
    fields = {name: getattr(snapshot, name) for name in Snapshot.__struct_fields__}
    fields.update(nodes=kept.nodes, jobs=kept.jobs, offers=kept.offers, problems=kept.problems)
    fields.update(wasted_per_hour=kept.wasted_per_hour, whole=snapshot)
    return _Narrowed(**fields)
