"""The bare command: the dashboard, or `--once`."""

from argparse import Namespace

from gpufleet.cli.charset import wants_ascii
from gpufleet.cli.console import can_draw
from gpufleet.cli.session import open_session
from gpufleet.fleet.filter_terms import parse_filter
from gpufleet.fleet.fleet import Fleet


def show(fleet: Fleet, arguments: Namespace) -> int:
    parse_filter(arguments.filter)  # A mistake in it should not wait for the providers.
    if not arguments.all:
        fleet.omit_hidden_jobs()
    if arguments.once or arguments.format or arguments.check or not can_draw():
        from gpufleet.cli.once import print_once

        return print_once(fleet, arguments)
    return _open_dashboard(fleet, arguments)


def _open_dashboard(fleet: Fleet, arguments: Namespace) -> int:
    from gpufleet.tui.app import WANTS_DEMO, run_dashboard
    from gpufleet.tui.preferences import DisplayOptions

    options = DisplayOptions(
        ascii=wants_ascii(arguments),
        mouse=not arguments.no_mouse,
        show_all=arguments.all,
        view=arguments.view,
        group_by=arguments.group_by,
        filter_text=arguments.filter,
    )
    code = run_dashboard(fleet, options)
    if code != WANTS_DEMO:
        return code
    demo = Namespace(**vars(arguments) | {"demo": True, "context": [], "all_contexts": False, "provider": []})
    with open_session(demo) as simulated:
        return run_dashboard(simulated, options)
