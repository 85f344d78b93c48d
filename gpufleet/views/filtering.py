"""Which records of a snapshot pass a filter. `filter_terms` has the language."""

from collections.abc import Mapping, Sequence
from functools import cached_property

from gpufleet.model import Gpu, Job, Node, Offer, Problem, Snapshot, shown_by_default, total_waste
from gpufleet.views.filter_terms import JOB_BY_NODE, NODE_BY_JOB, Term, parse_filter


class _Hits:
    """What one term finds in a snapshot, directly or through a related record."""

    def __init__(self, term: Term, snapshot: Snapshot, show_all: bool) -> None:
        self.term, self._snapshot, self._show_all = term, snapshot, show_all

    @cached_property
    def _candidates(self) -> Sequence[Job]:
        """A job that is hidden matters only if it has a problem."""
        snapshot = self._snapshot
        if self._show_all:
            return snapshot.jobs
        subjects = (snapshot.find(problem.subject) for problem in snapshot.problems)
        hidden = [it for it in subjects if isinstance(it, Job) and not shown_by_default(it)]
        return [*snapshot.shown_jobs, *hidden]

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
        return self.term.finds_jobs(self._candidates)

    @cached_property
    def _holders(self) -> list[Job]:
        jobs = self._own_jobs if self.term.key in NODE_BY_JOB else []
        return [job for job in jobs if job.gpus != 0 and not job.finished]

    @cached_property
    def nodes(self) -> set[str]:
        return self._own_nodes | self._troubled | {node for job in self._holders for node in job.nodes}

    @cached_property
    def jobs(self) -> set[str]:
        found = {job.id for job in self._own_jobs} | self._troubled
        if self.term.key in JOB_BY_NODE and (nodes := self._own_nodes):
            found.update(job.id for job in self._candidates if not nodes.isdisjoint(job.nodes))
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
        self._hits = [_Hits(term, snapshot, show_all) for term in parse_filter(filter_text)]

    @property
    def whole(self) -> Snapshot:
        """With the rows that `narrow` has left out of the snapshot, if it has."""
        return self.snapshot.whole if isinstance(self.snapshot, _Narrowed) else self.snapshot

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
        jobs = list(self.snapshot.jobs if self.show_all else self.snapshot.shown_jobs)
        for hits in self._hits:
            found, negated = hits.jobs, hits.term.negated
            jobs = [job for job in jobs if (job.id in found) != negated]
        return jobs

    @cached_property
    def cards(self) -> list[tuple[Node, Gpu]]:
        return [(node, card) for node in self._visible_nodes for card in self.cards_in(node)]

    def cards_in(self, node: Node) -> Sequence[Gpu]:
        cards: Sequence[Gpu] = node.cards or ()
        for hits in self._hits:
            cards = [card for card in cards if hits.has_card(node, card) != hits.term.negated]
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
        return total_waste(self.problems) if self.filtered else self.snapshot.wasted_per_hour


class _Narrowed(Snapshot, frozen=True, kw_only=True, dict=True):
    """Its lists are narrowed and its look-ups are not: a job keeps its cost when its node is filtered out."""

    whole: Snapshot

    def find_node(self, node_id: str) -> Node | None:
        return self.whole.find_node(node_id)

    def find_job(self, job_id: str) -> Job | None:
        return self.whole.find_job(job_id)

    def jobs_on(self, node: Node) -> Sequence[Job]:
        return self.whole.jobs_on(node)


def narrow(snapshot: Snapshot, filter_text: str, show_all: bool) -> Snapshot:
    """The snapshot with only what passes the filter, so that rows, totals and problems agree."""
    kept = Selection(snapshot, filter_text, show_all)
    fields = {name: getattr(snapshot, name) for name in Snapshot.__struct_fields__}
    fields.update(nodes=kept.nodes, jobs=kept.jobs, offers=kept.offers, problems=kept.problems)
    fields.update(wasted_per_hour=kept.wasted_per_hour, whole=snapshot)
    return _Narrowed(**fields)
