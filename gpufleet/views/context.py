"""A filtered snapshot, with the look-ups that cells need beside their own record."""

from collections.abc import Iterable, Mapping
from datetime import datetime
from functools import cached_property

from gpufleet.model import CardHistory, Gpu, Job, Node, Problem, ProviderState, Target, Totals, node_ids_of
from gpufleet.views.filtering import Selection


class ViewContext(Selection):
    watched: frozenset[str] = frozenset()  # ids of the sold-out offers that the user waits for

    @property
    def now(self) -> datetime:
        return self.snapshot.taken_at

    @cached_property
    def totals(self) -> Totals:
        return Totals.of(self.nodes) if self.filtered or self.show_all else self.snapshot.totals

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
    def job_loads(self) -> Mapping[str, float]:
        """Every job's load in one pass, for sorting and grouping."""
        loads: dict[str, list[float]] = {}
        for node in self.snapshot.nodes:
            for card in (node.cards or ()) if node.load is not None else ():
                if card.load is not None:
                    for job in card.jobs:
                        loads.setdefault(job, []).append(card.load)
        return {job: sum(readings) / len(readings) for job, readings in loads.items()}

    @cached_property
    def cheapest_offers(self) -> set[str]:
        """For each model, the id of the cheapest offer per GPU that is not sold out."""
        priced = (it for it in self.offers if it.available is not False and it.price_per_gpu_hour is not None)
        dearest_first = sorted(priced, key=lambda it: (it.price_per_gpu_hour, it.gpus, it.id), reverse=True)
        return set({offer.gpu_model: offer.id for offer in dearest_first}.values())

    def seconds_since(self, moment: datetime | None) -> float | None:
        return None if moment is None else (self.now - moment).total_seconds()

    def tenants(self, node: Node) -> list[Job]:
        """The jobs that hold a node now, the largest first."""
        jobs = (
            (self.whole.jobs if self.show_all else self.whole.shown_jobs)
            .grouped(node_ids_of)
            .get(node.id, ())
        )
        return sorted((job for job in jobs if not job.finished), key=lambda job: (-job.gpus_held, job.name))

    def concerns(self, target: Target) -> list[str]:
        """Whose problems show on its row: its own, its jobs', or those of the rented machine under it."""
        if isinstance(target, Node):
            return [target.id, *(job.id for job in self.tenants(target))]
        return [target.id, *(node.id for node in self.snapshot.nodes_of(target) if node.rented)]

    def problem_of(self, target: Target) -> Problem | None:
        return next(filter(None, map(self.worst_problems.get, self.concerns(target))), None)

    def holders(self, card: Gpu) -> list[Job]:
        return list(filter(None, map(self.snapshot.find_job, card.jobs)))

    def histories(self, cards: Iterable[tuple[Node, Gpu]]) -> list[CardHistory]:
        found = (self.snapshot.history.get((node.id, card.index)) for node, card in cards)
        return [history for history in found if history]
