"""One row in full. It stays live, and the row's commands work on it."""

import time
from collections.abc import Callable

from gpufleet.errors import explain
from gpufleet.fleet.fleet import Fleet
from gpufleet.model import Details, Job, Node, Offer, Problem, Target
from gpufleet.threads import spawn
from gpufleet.tui.pages.page import TextPage
from gpufleet.views.cells import Cell, cell
from gpufleet.views.context import ViewContext
from gpufleet.views.details import offer_details, problem_details, target_details
from gpufleet.views.drilldown import name_of, node_ids_in

DESCRIBE_SECONDS = 30
REFETCH_SECONDS = 15

Subject = Target | Offer | Problem


class DetailsPage(TextPage):
    def __init__(
        self, subject: Subject, context: ViewContext, fleet: Fleet, on_fetched: Callable[[], None]
    ) -> None:
        super().__init__(context)
        self.title = name_of(subject)
        self._subject, self._gone = subject, False
        self._fleet, self._on_fetched = fleet, on_fetched
        self._fetched: Details | str = "Loading…"
        self._fetch_due = 0.0

    @property
    def record(self) -> Subject | None:
        return None if self._gone else self._subject

    @property
    def node_ids(self) -> list[str]:
        return list(node_ids_in(self._subject))

    def update(self, context: ViewContext) -> None:
        super().update(context)
        current = self._current()
        self._subject, self._gone = current or self._subject, current is None
        if isinstance(current, Node | Job) and time.monotonic() >= self._fetch_due:
            self._fetch_due = float("inf")
            spawn(lambda: self._fetch(current), "describe")

    def _current(self) -> Subject | None:
        subject, snapshot = self._subject, self.context.snapshot
        if isinstance(subject, Offer):
            return next((offer for offer in snapshot.offers if offer.id == subject.id), None)
        if isinstance(subject, Problem):
            return next((problem for problem in snapshot.problems if problem.key == subject.key), None)
        return snapshot.find(subject.id)

    def _fetch(self, target: Target) -> None:
        try:
            with self._fleet.running.within(DESCRIBE_SECONDS) as deadline:
                self._fetched = self._fleet.actions.describe(target, deadline)
        except Exception as error:  # A plugin's mistake costs only this section.
            self._fetched = explain(error)
        self._fetch_due = time.monotonic() + REFETCH_SECONDS
        self._on_fetched()

    def write(self, width: int, height: int) -> list[Cell]:
        subject = self._subject
        gone = [cell("No longer listed. This is how it was last seen.", "warning"), ()] if self._gone else []
        if isinstance(subject, Offer):
            return gone + offer_details(subject, self.context, width)
        if isinstance(subject, Problem):
            return gone + problem_details(subject, width)
        return gone + target_details(subject, self._fetched, self.context, width, height)
