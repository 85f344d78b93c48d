"""The key that fixes each problem, as a column."""

from collections.abc import Mapping
from dataclasses import replace

from gpufleet.model import Problem, Remedy
from gpufleet.sdk.actions import TEARDOWN
from gpufleet.tui.keys import Keymap
from gpufleet.views.cells import Cell
from gpufleet.views.context import ViewContext
from gpufleet.views.table import Column, View

REMEDIES: Mapping[Remedy, tuple[str, str]] = {  # the command, and what to call it
    "terminate": (TEARDOWN.binding, TEARDOWN.verb),
    "launch": ("launch", "launch"),
    "lease": ("lease", "lease"),
    "logs": ("logs", "logs"),
    "describe": ("describe", "describe"),
}


def with_remedies(problems: View[Problem], keymap: Keymap) -> View[Problem]:
    def fix(problem: Problem, context: ViewContext) -> Cell:
        needs_target = problem.remedy in ("terminate", "lease", "logs")
        possible = not needs_target or context.snapshot.find(problem.subject)
        return (keymap.hint(*REMEDIES[problem.remedy]) if possible else ()) or keymap.hint(
            *REMEDIES["describe"]
        )

    *figures, message = problems.columns
    return replace(problems, columns=[*figures, Column("FIX", fix, priority=1), message])
