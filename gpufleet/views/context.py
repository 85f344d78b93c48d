"""A snapshot as the views see it: filtered, and able to say what changed since an earlier one."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from itertools import filterfalse
from typing import Any, NamedTuple, TypeVar, get_args

from gpufleet.fleet.filter_terms import JOB_BY_NODE, NODE_BY_JOB, Term, parse_filter, state_words
from gpufleet.model import (
    CardHistory,
    CardState,
    Gpu,
    Job,
    Node,
    Offer,
    Problem,
    ProviderState,
    Rows,
    Snapshot,
    Target,
)
from gpufleet.model.snapshot import Totals, node_ids_of, shown_by_default, total_waste

RowT = TypeVar("RowT", Node, Job)
ValueT = TypeVar("ValueT")
Test = Callable[[Term], Callable[[ValueT], bool]]  # whether a term finds a record, or one related to it

_CARD_STATES = get_args(CardState)
FEW_CHANGES = 16  # Beyond these and an eighth of the fleet, starting again is quicker than updating.


class Difference(NamedTuple):
    """The ids of the nodes and jobs that changed since `earlier`, and of their neighbours."""

    earlier: "ViewContext"
    ids: set[str]


def among(rows: Rows[RowT], ids: Iterable[str]) -> list[RowT]:
    return list(filter(None, map(rows.get, ids)))


class ViewContext:
    """Everything is computed on first use. `next` gives a context that reuses this one's work."""

    watched: frozenset[str] = frozenset()  # ids of the sold-out offers that the user waits for

    def __init__(self, snapshot: Snapshot, filter_text: str = "", show_all: bool = False) -> None:
        self.snapshot, self.filter_text, self.show_all = snapshot, filter_text, show_all
        self.now = snapshot.taken_at
        self._terms = parse_filter(filter_text, snapshot.user)
        self.filtered = bool(self._terms)
        self.provider_places = {provider.name: place for place, provider in enumerate(snapshot.providers)}
        queues = [self._queues_under(term) for term in self._terms if term.key == "queue"]
        self._settings = (
            filter_text,
            show_all,
            self.provider_places,
            queues,
            [it.user for it in self._terms],
        )
        self._followed: dict[Hashable, tuple[ViewContext, Any]] = {}  # shared with the contexts that follow

    def next(self, snapshot: Snapshot, filter_text: str, show_all: bool) -> "ViewContext":
        context = ViewContext(snapshot, filter_text, show_all)
        if context._settings == self._settings:
            context._followed = self._followed
        return context

    def since(self, earlier: "ViewContext | None") -> Difference | None:
        """None where everything must be computed again.

        It covers what is computed from a node and its jobs, or from a job, its nodes and their jobs.
        """
        if earlier is None or earlier._settings != self._settings:
            return None
        nodes = self.snapshot.nodes.changes_since(earlier.snapshot.nodes)
        jobs = self.visible_jobs.changes_since(earlier.visible_jobs)
        if len(nodes) + len(jobs) > FEW_CHANGES + (len(self.snapshot.nodes) + len(self.visible_jobs)) // 8:
            return None
        ids = {node.id for change in nodes for node in change if node}
        for before, after in zip(earlier._with_problem.values(), self._with_problem.values(), strict=True):
            ids |= before ^ after
        changed = [*(job for change in jobs for job in change if job), *among(self.visible_jobs, ids)]
        ids.update(it for job in changed for it in (job.id, *job.nodes))
        ids.update([job.id for it in ids for job in self._jobs_by_node.get(it, ())])
        return Difference(earlier, ids)

    def follow(
        self, key: Hashable, build: Callable[[], ValueT], update: Callable[[ValueT, Difference], ValueT]
    ) -> ValueT:
        """A value that is built once, and then updated from each context to the next."""
        difference = self.since(self._followed[key][0]) if key in self._followed else None
        value = update(self._followed[key][1], difference) if difference else build()
        self._followed[key] = self, value
        return value

    @cached_property
    def visible_nodes(self) -> Rows[Node]:
        """Before filtering."""
        return self.snapshot.nodes if self.show_all else self.snapshot.nodes.where(shown_by_default)

    @cached_property
    def visible_jobs(self) -> Rows[Job]:
        return self.snapshot.jobs if self.show_all else self.snapshot.shown_jobs

    @cached_property
    def _jobs_by_node(self) -> Mapping[str, Sequence[Job]]:
        return self.visible_jobs.grouped(node_ids_of)

    @cached_property
    def _gpu_jobs_by_node(self) -> Mapping[str, Sequence[Job]]:
        return self.snapshot.shown_jobs.grouped(node_ids_of)

    @cached_property
    def nodes(self) -> Rows[Node]:
        return self._filtered("nodes", self.visible_nodes, self._node_test)

    @cached_property
    def jobs(self) -> Rows[Job]:
        return self._filtered("jobs", self.visible_jobs, self._job_test)

    @cached_property
    def offers(self) -> list[Offer]:
        return self._passing(self.snapshot.offers, lambda term: term.in_offer)

    @cached_property
    def problems(self) -> list[Problem]:
        return self._passing(self.snapshot.problems, self._problem_test)

    def cards_in(self, node: Node) -> Sequence[Gpu]:
        cards: Sequence[Gpu] = node.cards or ()
        for term in self._terms:
            found = self._found_cards(term, node, cards)
            cards = [card for card in cards if card not in found] if term.negated else found
        return cards

    def _found_cards(self, term: Term, node: Node, cards: Sequence[Gpu]) -> Sequence[Gpu]:
        key, subjects = term.key, self._with_problem[term]
        if key == "gpu":
            return [it for it in cards if term.accepts(node.model_of(it))]
        if key == "card":
            return [it for it in cards if any(map(term.accepts, state_words(it)))]
        if term.in_node(node) or node.id in subjects:
            return cards
        holders = set(self._holders_found(term, node))
        if subjects:
            holders.update(job.id for job in self._jobs_by_node.get(node.id, ()) if job.id in subjects)
        by_state = key in (None, "status") and any(map(term.accepts, _CARD_STATES))
        if not (holders or by_state):
            return ()
        return [
            it for it in cards if (by_state and term.accepts(it.state)) or not holders.isdisjoint(it.jobs)
        ]

    def passes(self, fields: Mapping[str, str | None], also: Iterable[tuple[str, str | None]] = ()) -> bool:
        """For a row that is none of the snapshot's own records. `fields` and `also` are by filter key."""
        pairs = [*fields.items(), *also]
        return all(
            any(term.accepts(value) for key, value in pairs if term.key in (None, key)) != term.negated
            for term in self._terms
        )

    def _passing(self, records: Iterable[ValueT], test: Test[ValueT]) -> list[ValueT]:
        for term in self._terms:
            records = (filterfalse if term.negated else filter)(test(term), records)
        return list(records)

    def _filtered(self, key: str, rows: Rows[RowT], test: Test[RowT]) -> Rows[RowT]:
        def update(kept: Rows[RowT], difference: Difference) -> Rows[RowT]:
            gone: dict[str, RowT | None] = {row.id: None for row in among(kept, difference.ids)}
            return kept.updated(gone | {it.id: it for it in self._passing(among(rows, difference.ids), test)})

        return self.follow(key, lambda: Rows(self._passing(rows, test)), update) if self._terms else rows

    @cached_property
    def _with_problem(self) -> Mapping[Term, set[str]]:
        """For each term, the subjects of the kinds of problem that it names."""
        problems = self.snapshot.problems
        return {
            term: {it.subject for it in problems if term.key in (None, "problem") and term.accepts(it.kind)}
            for term in self._terms
        }

    def _node_test(self, term: Term) -> Callable[[Node], bool]:
        in_node, subjects = term.in_node, self._with_problem[term]
        return lambda node: in_node(node) or node.id in subjects or bool(self._holders_found(term, node))

    def _holders_found(self, term: Term, node: Node) -> list[str]:
        """The ids of the jobs through which the term finds this node."""
        jobs = self._gpu_jobs_by_node.get(node.id, ()) if term.key in NODE_BY_JOB else ()
        return [job.id for job in jobs if term.in_job(job) and job.gpus != 0 and not job.finished]

    def _job_test(self, term: Term) -> Callable[[Job], bool]:
        in_job, subjects = term.in_job, self._with_problem[term]
        if term.key == "queue" and (fed := self._queues_under(term)):
            return lambda job: in_job(job) or (job.provider, job.namespace, job.queue) in fed
        nodes = self._own_nodes(term) if term.key in JOB_BY_NODE else set()
        if not (nodes or subjects):
            return in_job
        return lambda job: in_job(job) or not nodes.isdisjoint(job.nodes) or job.id in subjects

    def _queues_under(self, term: Term) -> set[tuple[str, str | None, str | None]]:
        """Those that draw on a queue which the term names."""
        providers = self.snapshot.providers
        return {
            (one.name, it.namespace, it.name)
            for one in providers
            for it in one.queues
            if term.accepts(it.parent)
        }

    def _own_nodes(self, term: Term) -> set[str]:
        """The ids of the nodes that the term finds by their own fields."""
        nodes = self.snapshot.nodes
        return self.follow(
            ("own nodes", term.key, term.value),
            lambda: {node.id for node in filter(term.in_node, nodes)},
            lambda ids, change: (
                ids - change.ids | {it.id for it in among(nodes, change.ids) if term.in_node(it)}
            ),
        )

    def _problem_test(self, term: Term) -> Callable[[Problem], bool]:
        finds_node, finds_job = self._node_test(term), self._job_test(term)

        def finds_subject(subject: str) -> bool:
            if target := self.snapshot.find(subject):
                return finds_node(target) if isinstance(target, Node) else finds_job(target)
            return subject in self._with_problem[term]

        return lambda it: term.in_problem(it) or (term.key != "problem" and finds_subject(it.subject))

    @cached_property
    def totals(self) -> Totals:
        return Totals.of(self.nodes)

    @cached_property
    def wasted_per_hour(self) -> float:
        return total_waste(self.problems) if self.filtered else self.snapshot.wasted_per_hour

    @cached_property
    def stale(self) -> Mapping[str, ProviderState]:
        """Providers whose rows may be out of date, by name."""
        return {it.name: it for it in self.snapshot.providers if it.status in ("stale", "error")}

    @cached_property
    def open_problems(self) -> list[Problem]:
        return [problem for problem in self.problems if not problem.snoozed_until]

    @cached_property
    def worst_problems(self) -> Mapping[str, Problem]:
        """By subject. A snoozed problem is not shown on its subject's row."""
        return {it.subject: it for it in reversed(self.snapshot.problems) if not it.snoozed_until}

    @cached_property
    def cheapest_offers(self) -> set[str]:
        """For each model, the id of the cheapest offer per GPU that is not sold out."""
        priced = (it for it in self.offers if it.available is not False and it.price_per_gpu_hour is not None)
        by_price = sorted(priced, key=lambda it: (it.price_per_gpu_hour, it.gpus, it.id), reverse=True)
        return set({offer.gpu_model: offer.id for offer in by_price}.values())

    def seconds_since(self, moment: datetime | None) -> float | None:
        return None if moment is None else (self.now - moment).total_seconds()

    def load_of(self, job: Job) -> float | None:
        """As `Snapshot.load_of`, without visiting the cards of unmeasured nodes."""
        for node_id in job.nodes:
            if (node := self.snapshot.nodes.get(node_id)) and node.load is not None:
                return self.snapshot.load_of(job)
        return None

    def tenants(self, node: Node) -> list[Job]:
        """The jobs that hold a node now, the largest first."""
        jobs = self._jobs_by_node.get(node.id, ())
        return sorted((job for job in jobs if not job.finished), key=lambda job: (-job.gpus_held, job.name))

    def concerns(self, target: Target) -> list[str]:
        """Whose problems show on its row: its own, its jobs', or those of the rented machine under it."""
        if isinstance(target, Node):
            return [target.id, *(job.id for job in self.tenants(target))]
        return [target.id, *(node.id for node in self.snapshot.nodes_of(target) if not node.takes_jobs)]

    def problem_of(self, target: Target) -> Problem | None:
        return next(filter(None, map(self.worst_problems.get, self.concerns(target))), None)

    def holders(self, card: Gpu) -> list[Job]:
        return among(self.snapshot.jobs, card.jobs)

    def histories(self, cards: Iterable[tuple[Node, Gpu]]) -> list[CardHistory]:
        found = (self.snapshot.history.get((node.id, card.index)) for node, card in cards)
        return [history for history in found if history]
