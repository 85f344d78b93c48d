"""`gpufleet watch`."""

import os
import time
from argparse import Namespace
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from gpufleet.cli import exit_codes, records
from gpufleet.cli.console import say
from gpufleet.cli.session import interruptible, require_providers
from gpufleet.errors import FleetError, UsageError
from gpufleet.fleet.fleet import Fleet
from gpufleet.fleet.team.watch import Watch
from gpufleet.model import Problem, Snapshot
from gpufleet.views import TABS, problems
from gpufleet.views.context import ViewContext

TEXTFILE_EVERY_SECONDS = 14


def watch(fleet: Fleet, arguments: Namespace) -> int:
    require_providers(fleet)
    textfile = _Textfile(Path(arguments.textfile)) if arguments.textfile else None
    fleet.omit_hidden_jobs()
    watcher = watcher_of(fleet)
    fleet.on_notice = lambda notice: say(f"{fleet.clock():%Y-%m-%dT%H:%M:%SZ} {notice.message}")
    fleet.start(lambda: None, watcher.is_acting)
    with interruptible(fleet) as deadline:
        watcher.run(deadline, textfile.renew if textfile else lambda snapshot: None)
    if watcher.has_acted:
        with suppress(FleetError):  # The time since its last round.
            fleet.recorder.record(fleet.snapshot())
    return exit_codes.OK


def watcher_of(fleet: Fleet) -> Watch:
    return fleet.watcher(_selected, lambda problem: _described(problem, fleet))


def _selected(snapshot: Snapshot, filter_text: str) -> Sequence[Problem]:
    return ViewContext(snapshot, filter_text).problems


def _described(problem: Problem, fleet: Fleet) -> dict[str, Any]:
    assert problems.VIEW.export is not None
    return records.exported(problems.VIEW.export, [problem], ViewContext(Snapshot(taken_at=fleet.clock())))[0]


class _Textfile:
    """For node_exporter, which runs as another user and must never see half a file."""

    def __init__(self, path: Path) -> None:
        if path.is_dir() or not os.access(path.parent, os.W_OK):
            raise UsageError(f"Cannot write {path}", "Name a file in a folder that you may write to.")
        self._path, self._due, self._failure = path, 0.0, ""
        self._views = [tab.load() for tab in TABS.values() if not (tab.grouped or tab.past)]
        self._context: ViewContext | None = None

    def renew(self, snapshot: Snapshot) -> None:
        if time.monotonic() < self._due or any(it.status == "loading" for it in snapshot.providers):
            return
        self._due = time.monotonic() + TEXTFILE_EVERY_SECONDS
        self._context = self._context.next(snapshot, "", False) if self._context else ViewContext(snapshot)
        text = records.as_prometheus(self._context, [view for view in self._views if view.export])
        draft = self._path.with_name(f".{self._path.name}.{os.getpid()}")
        try:
            draft.write_text(f"{text}\n", encoding="utf-8")
            draft.chmod(0o644)
            draft.replace(self._path)
            self._failure = ""
        except OSError as error:
            if self._failure != (failure := f"Cannot write {self._path}: {error.strerror}"):
                say(failure)
            self._failure = failure
