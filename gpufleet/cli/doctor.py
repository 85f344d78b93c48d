"""`gpufleet doctor`."""

from argparse import Namespace
from collections.abc import Sequence

from gpufleet import __version__
from gpufleet.cli import exit_codes
from gpufleet.cli.session import require_providers
from gpufleet.fleet.fleet import Fleet
from gpufleet.model import Check
from gpufleet.text import plain_lines

_MARKS = {"ok": "ok  ", "warning": "warn", "failed": "FAIL"}


def doctor(fleet: Fleet, arguments: Namespace) -> int:
    _check_dashboard_settings(fleet)
    own = fleet.doctor.check_state()
    _print_section(f"gpufleet {__version__}", own)
    require_providers(fleet)
    by_provider = fleet.doctor.check_providers(arguments.timeout)
    states = fleet.provider_states()
    for state, (name, checks) in zip(states, by_provider.items(), strict=True):
        _print_section(f"\n{name} ({state.type}{', experimental' if state.experimental else ''})", checks)
    failing = [any(check.outcome == "failed" for check in checks) for checks in by_provider.values()]
    if all(failing) or any(check.outcome == "failed" for check in own):
        return exit_codes.FAILED
    partial = any(state.status == "partial" for state in states)
    return exit_codes.PARTIAL if any(failing) or partial else exit_codes.OK


def _check_dashboard_settings(fleet: Fleet) -> None:
    """Only the dashboard reads these, and raises UsageError for a bad one."""
    if fleet.config.keys or fleet.config.theme:
        from gpufleet.tui.keys import Keymap
        from gpufleet.tui.theme import choose_theme

        Keymap.of(fleet)
        choose_theme(fleet.config.theme, no_color=False, color_system=None)


def _print_section(title: str, checks: Sequence[Check]) -> None:
    print(plain_lines(title))
    for check in checks:
        print(f"  {_MARKS[check.outcome]}  {check.finding}")
        if check.fix:
            print(f"        Fix: {check.fix}")
