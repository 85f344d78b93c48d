"""What can be done with the selected row. Dialogs are imported when first opened, for a quick start."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from textual.app import App

from gpufleet.errors import explain
from gpufleet.fleet.actions import Confirmation, Item, Particulars
from gpufleet.fleet.fleet import Fleet
from gpufleet.model import Job, Node, Offer, Problem, Replica, Target, TimelineEvent
from gpufleet.sdk.actions import ActionSpec
from gpufleet.tui.active_operations import in_background
from gpufleet.tui.choices import Choice, remedy_of
from gpufleet.tui.forwards import PortForwards
from gpufleet.tui.keys import Keymap, command_name
from gpufleet.tui.navigation import Navigator
from gpufleet.tui.pages.details import DetailsPage, Subject
from gpufleet.tui.pages.manifest import ManifestPage
from gpufleet.tui.pages.table import TablePage
from gpufleet.tui.shell import open_shell
from gpufleet.tui.watching import OfferWatch
from gpufleet.units import exact_duration, parse_duration
from gpufleet.views.drilldown import inside, name_of, problem_of, target_of
from gpufleet.views.replicas import Rank

SNOOZE_SECONDS = 24 * 3600
COPY_NOTICE_SECONDS = 12  # long enough to copy by hand where the terminal has no OSC 52


class RowCommands:
    def __init__(
        self,
        app: App[Any],
        fleet: Fleet,
        keymap: Keymap,
        navigator: Navigator,
        watch: OfferWatch,
        forwards: PortForwards,
        wake: Callable[[], None],
    ) -> None:
        self._app, self._fleet, self._navigator = app, fleet, navigator
        self._keymap, self._watch, self._forwards, self._wake = keymap, watch, forwards, wake

    def choices(self) -> list[Choice]:
        page = self._navigator.page
        record = page.record
        target, problem = target_of(record, page.context), problem_of(record, page.context)
        found = [
            *self._marked(),
            *self._launching(record, target, problem),
            *(self._on_target(target, record) if target else ()),
            *(self._looking(record, target) if record is not None else ()),
            *(self._on_problem(problem) if problem else ()),
        ]
        if isinstance(page, TablePage):
            found.append(Choice("mark-all", partial(self._mark_all, page)))
        if isinstance(page, ManifestPage) and page.text:
            found.append(Choice("copy", partial(self._copy, page.text, page.title), "copy"))
        own = problem and (target is None or problem.subject == target.id)
        remedy = remedy_of(problem, self._keymap)[0] if problem and own else None
        return [it._replace(foremost=True) if it.name == remedy else it for it in found]

    def _launching(self, record: object, target: Target | None, problem: Problem | None) -> Iterator[Choice]:
        snapshot = self._navigator.context.snapshot
        if isinstance(record, Offer):
            provider = snapshot.provider(record.provider)
            if provider and provider.can_launch and record.source != "bundled" and not self._fleet.read_only:
                yield Choice("open", partial(self._launch, record), "launch here", foremost=True)
                yield Choice("launch", partial(self._launch, record))
            yield from self._watching(record)
        if not any(provider.can_launch for provider in snapshot.providers):
            return
        job = target if isinstance(target, Job) else None
        if problem and problem.offer and job and problem.subject == job.id:
            yield Choice(
                "launch", partial(self._launch, problem.offer, job), f"launch on {problem.offer.provider}"
            )
        yield Choice("launch", self._launch, "launch")
        if job:
            yield Choice("launch-like", partial(self._launch, None, job))

    def _watching(self, offer: Offer) -> Iterator[Choice]:
        def toggle() -> None:
            self._watch.toggle(offer)
            self._navigator.show(self._navigator.context.snapshot, watched=self._watch.ids)

        if offer.id in self._watch.ids:
            yield Choice("watch", toggle, "stop watching")
        elif offer.available is False and not offer.owned:
            yield Choice("watch", toggle, "watch")

    def _marked(self) -> Iterator[Choice]:
        page = self._navigator.page
        if isinstance(page, TablePage) and (rows := page.cursor.marked):
            found = (target_of(row.record, page.context) for row in rows)
            targets = list({target.id: target for target in found if target}.values())
            allowed = [self._fleet.actions.allowed(target) for target in targets]
            specs = [it for it in self._fleet.actions.specs.values() if it.rows != "replica"]
            # With marks, a key never acts on the selected row alone. A marked one may forbid it.
            for spec in (
                sorted(specs, key=lambda spec: -sum(spec.name in names for names in allowed))
                if targets
                else ()
            ):
                applies = any(spec.name in names for names in allowed)
                label = f"{spec.verb} {len(targets)} marked" if applies else None
                yield self._action(spec, targets)._replace(label=label, foremost=applies)

    def _mark_all(self, page: TablePage) -> None:
        """Those that `space` could mark."""
        actions = self._fleet.actions
        names = {spec.name for spec in actions.specs.values() if spec.rows != "replica"}

        def can_be_marked(record: object) -> bool:
            target = None if isinstance(record, Rank) else target_of(record, page.context)
            return target is not None and not names.isdisjoint(actions.allowed(target))

        page.cursor.toggle_marks([row for row in page.cursor.rows if can_be_marked(row.record)])

    def _on_target(self, target: Target, record: object) -> Iterator[Choice]:
        actions = self._fleet.actions.allowed(target)
        replica = record.replica if isinstance(record, Rank) else None
        if "logs" in actions:
            yield Choice("logs", partial(self._logs, target, replica), "logs")
        if "shell" in actions:
            yield Choice("shell", partial(open_shell, self._app, self._fleet, target, replica), "shell")
            yield Choice("forward", partial(self._forwards.ask, target, replica))
        specs = [spec for spec in self._fleet.actions.specs.values() if spec.name in actions]
        if replica:  # Any other action would apply to the whole job, not to the replica that the row names.
            yield from (self._action(spec, [target], replica) for spec in specs if spec.rows == "replica")
            return
        specs = [spec for spec in specs if spec.rows != "replica"]
        if specs and isinstance(page := self._navigator.page, TablePage):
            yield Choice("mark", page.cursor.toggle_mark)
        if "lease" in actions:
            yield Choice("lease", partial(self._edit_lease, target), "lease")
        # On a node that is out of use, a narrow footer should show the way back before the way further out.
        is_out = isinstance(target, Node) and target.status == "cordoned"
        specs.sort(key=lambda spec: is_out and spec.takes_reason == "asked")
        yield from (self._action(spec, [target]) for spec in specs)

    def _action(self, spec: ActionSpec, targets: Sequence[Target], replica: Replica | None = None) -> Choice:
        return Choice(
            command_name(spec), partial(self._act, spec.name, targets, replica), spec.verb, action=spec
        )

    def _looking(self, record: object, target: Target | None) -> Iterator[Choice]:
        navigator = self._navigator
        subject = target or (record if isinstance(record, Offer | Problem) else None)
        if isinstance(navigator.page, TablePage):
            if view := inside(record):
                yield Choice("open", lambda: navigator.enter(TablePage(view, navigator.context)), "open")
            if isinstance(record, Rank) and "logs" in self._fleet.actions.allowed(record.job):
                yield Choice("open", partial(self._logs, record.job, record.replica))
            if isinstance(record, TimelineEvent) and not subject:
                yield Choice("open", partial(self._recall, record), "open")
                yield Choice("describe", partial(self._recall, record))
            if subject:
                yield Choice("open", partial(self._describe, subject))
                yield Choice("describe", partial(self._describe, subject), "describe")
        if target:
            yield Choice(
                "yaml",
                partial(self._yaml, target, record.replica if isinstance(record, Rank) else None),
                "yaml",
            )
        yield Choice("copy", partial(self._copy, name_of(record)), "copy")
        if addresses := _addresses(record, target):
            yield Choice("copy-address", partial(self._copy, ",".join(addresses)))

    def _on_problem(self, problem: Problem) -> Iterator[Choice]:
        label, seconds = ("wake", 0) if problem.snoozed_until else ("snooze", SNOOZE_SECONDS)
        snooze = partial(self._snooze, problem, seconds, "")
        yield Choice("snooze", partial(self._after_asking, problem, snooze), label)
        yield Choice("snooze-for", partial(self._ask_to_snooze, problem))

    def _after_asking(self, problem: Problem, change: Callable[[], object]) -> None:
        """Another person's snooze is not changed unawares."""
        if problem.snoozed_by in (None, self._fleet.user):
            change()
            return
        from gpufleet.tui.dialogs.dialog import confirm

        item = Item(problem.name, f"{problem.snoozed_by} snoozed it.", [*filter(None, [problem.snooze_note])])
        confirm(
            self._app,
            Confirmation(f"Change the snooze of {problem.snoozed_by}?", [item]),
            "change it",
            change,
        )

    def _ask_to_snooze(self, problem: Problem) -> None:
        from gpufleet.tui.dialogs.dialog import Question

        def accept(answer: str) -> Callable[[], object]:
            length, _, note = answer.partition(" ")
            return partial(
                self._after_asking, problem, partial(self._snooze, problem, parse_duration(length), note)
            )

        explanation = "For how long, and why? Write it as: 3d waiting for the dataset"
        self._app.push_screen(Question(f"Snooze {problem.name}", explanation, accept, "24h"))

    def _snooze(self, problem: Problem, seconds: int, note: str) -> None:
        length = "24 hours" if seconds == SNOOZE_SECONDS else exact_duration(seconds)
        result = f"is snoozed for {length}" if seconds else "is back"
        in_background(
            self._app,
            partial(self._fleet.snooze, [problem], self._navigator.context.snapshot, seconds, note),
            lambda _: self._app.notify(f"The problem with {problem.name} {result}."),
            lambda error: self._app.notify(explain(error), severity="error"),
        )

    def _recall(self, event: TimelineEvent) -> None:
        from gpufleet.tui.pages.past import EventPage

        log = self._fleet.store.end_of_saved_log(event.launch_id) if event.launch_id else None
        self._navigator.enter(EventPage(event, self._navigator.context, log))

    def _describe(self, subject: Subject) -> None:
        self._navigator.enter(DetailsPage(subject, self._navigator.context, self._fleet, self._wake))

    def _yaml(self, target: Target, replica: Replica | None) -> None:
        self._navigator.enter(ManifestPage(target, replica, self._navigator.context, self._fleet, self._wake))

    def _copy(self, text: str, title: str | None = None) -> None:
        self._app.copy_to_clipboard(text)
        self._app.notify(title or text, title="Copied", timeout=COPY_NOTICE_SECONDS)

    def _launch(self, offer: Offer | None = None, like: Job | None = None) -> None:
        from gpufleet.tui.dialogs.launch.form import LaunchForm

        self._app.push_screen(LaunchForm(self._fleet, self._navigator.await_launch, offer=offer, like=like))

    def _logs(self, target: Target, replica: Replica | None) -> None:
        from gpufleet.tui.logs.screen import LogScreen

        self._app.push_screen(LogScreen(self._fleet, target, replica))

    def _act(self, name: str, targets: Sequence[Target], replica: Replica | None) -> None:
        from gpufleet.tui.dialogs.actions import act

        act(self._app, self._fleet, name, targets, self._navigator.unmark, Particulars(replica, patient=True))

    def _edit_lease(self, target: Target) -> None:
        from gpufleet.tui.dialogs.actions import edit_lease

        edit_lease(self._app, self._fleet, target)


def _addresses(record: object, target: Target | None) -> list[str]:
    if isinstance(target, Node):
        return [target.address] if target.address else []
    replicas = (record.replica,) if isinstance(record, Rank) else target.replicas if target else ()
    return [replica.hostname for replica in replicas if replica.hostname]
