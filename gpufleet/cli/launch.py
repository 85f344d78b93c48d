"""`gpufleet launch`."""

import sys
from argparse import Namespace
from pathlib import Path
from typing import Any, TextIO

from gpufleet.cli import exit_codes, records
from gpufleet.cli.console import ProgressLine, confirm, require_a_way_to_confirm, say
from gpufleet.cli.formats import as_columns, as_json
from gpufleet.cli.session import interruptible, look_up
from gpufleet.cli.streams import only_data_on_stdout
from gpufleet.documents import dump_yaml
from gpufleet.errors import Cancelled, FleetError, NoCapacity, UsageError
from gpufleet.fleet.actions.launch import Placement, Result, masked_request
from gpufleet.fleet.fleet import Fleet
from gpufleet.model import Snapshot
from gpufleet.sdk.protocols import LogOptions
from gpufleet.tasks.bundle import measure
from gpufleet.tasks.policy import apply_policy
from gpufleet.tasks.ranking import ADDS_NODES, Candidate
from gpufleet.tasks.request import LaunchRequest, Overrides, build_request
from gpufleet.text import as_arguments, describe_gpus, plain, plain_lines, plain_name
from gpufleet.threads import begin
from gpufleet.units import dollars
from gpufleet.views import prices
from gpufleet.views.context import ViewContext

MOST_CANDIDATES_SHOWN = 10
_TITLES = ["PROVIDER", "GPUS", "REGION", "TIER", "PER HOUR", "OUTLOOK"]
_OUTLOOKS = {"now": "fits now", "maybe": "capacity unknown", "queue": "will queue", "sold out": "sold out"}


def launch(fleet: Fleet, arguments: Namespace) -> int:
    output = sys.stdout
    with only_data_on_stdout():  # Plugins and policy hooks are called all the way through.
        result = _launch(fleet, arguments, output)
    return _follow(fleet, result) if result and arguments.follow else exit_codes.OK


def _follow(fleet: Fleet, result: Result) -> int:
    """The first machine's log, and then as `wait`. With --down, the teardown follows at once."""
    from gpufleet.cli.logs import print_log
    from gpufleet.cli.wait import wait_for

    sys.stdout.flush()
    try:
        with interruptible(fleet) as deadline:
            targets = fleet.waiter.once_listed(result.candidate.offer.provider, result.target_ids, deadline)
            try:
                print_log(fleet, targets[0], LogOptions(follow=True), deadline)
            except Cancelled:
                raise
            except FleetError as error:  # The job's outcome is what counts.
                say(f"gpufleet: {error}")
            deadline.check()
            code = wait_for(fleet, targets, deadline)
            is_to_go = result.candidate.task.down and not result.candidate.offer.owned and not code
            outcomes = fleet.reaper.reap(deadline, recurs=False) if is_to_go else []
    except Cancelled:
        say(f"{result.name} goes on.")
        return exit_codes.INTERRUPTED
    for outcome in outcomes:
        say(outcome.message)
    return exit_codes.UNCERTAIN if any(it.went_wrong and it.name == result.name for it in outcomes) else code


def _launch(fleet: Fleet, arguments: Namespace, output: TextIO) -> Result | None:
    request = _request(arguments)
    if not arguments.dry_run:
        fleet.actions.require_writable("launch")
        require_a_way_to_confirm(arguments)
    if (task := request.tasks[0]).uploads:
        measure(task)  # Too much to upload is better heard before anything is rented.
    look_up(fleet, arguments)
    faults = begin(fleet.launcher.look_for_faults)
    with fleet.running.within(arguments.timeout) as deadline:
        fleet.launcher.fetch_quotes(apply_policy(request, fleet.policy), deadline)
    faults.result()
    snapshot = fleet.snapshot()
    placement = fleet.launcher.place(request, snapshot, wait=arguments.wait)
    if arguments.dry_run:
        _dry_run(fleet, placement, snapshot, output, as_data=arguments.format == "json")
        return None
    confirm(fleet.launcher.confirm(placement), arguments)
    with interruptible(fleet) as deadline, ProgressLine() as progress:
        result = fleet.launcher.launch(placement, progress, deadline)
    first = every = result.name
    if plain(result.name) != result.name:  # It holds a secret.
        first, every = as_arguments(result.target_ids[0]), as_arguments(*result.target_ids)
    ways_in = [f"ssh {first}", f"exec {first} -- COMMAND"] if result.candidate.task.dev else []
    say("\n  gpufleet ".join([result.message, *ways_in, f"logs {first} --follow", f"down {every}"]))
    if arguments.format == "json":
        launched = {
            "id": result.target_ids[0],
            "ids": result.target_ids,
            "name": result.name,
            "launch_id": result.launch_id,
        }
        print(as_json(launched | _candidate_data(result.candidate, snapshot)), file=output)
    else:
        print(*map(plain_name, result.target_ids), sep="\n", file=output)
    return result


def _request(arguments: Namespace) -> LaunchRequest:
    if not (arguments.task_file or arguments.gpus or arguments.image or arguments.program or arguments.dev):
        example = "gpufleet launch --gpus H100:8 -- python train.py"
        raise UsageError("There is nothing to launch", f"Give a task file, or flags and a command: {example}")
    only_provider = arguments.provider[0] if len(arguments.provider) == 1 else None
    overrides = Overrides(
        name=arguments.name,
        gpus=arguments.gpus,
        cpus=arguments.cpus,
        memory=arguments.memory,
        nodes=arguments.nodes,
        image=arguments.image,
        env=arguments.env,
        secrets=arguments.secret,
        provider="joined" if arguments.machine else only_provider,
        max_price=arguments.max_price,
        lease=arguments.lease,
        idle=arguments.idle,
        down=arguments.down,
        command=arguments.program,
        no_rent=arguments.no_rent,
        spot=arguments.spot or None,
        queue=arguments.machine or arguments.queue,
        dev=arguments.dev,
        outputs=arguments.output,
        volumes=arguments.volume,
    )
    return build_request(Path(arguments.task_file) if arguments.task_file else None, overrides)


def _dry_run(
    fleet: Fleet, placement: Placement, snapshot: Snapshot, output: TextIO, *, as_data: bool
) -> None:
    data: dict[str, Any] = {
        "candidates": [_candidate_data(candidate, snapshot) for candidate in placement.candidates],
        "request": None,
        "warnings": list(placement.request.warnings),
        "changes": list(placement.request.changes),
        "ruled_out": [
            {"provider": one.provider, "reason": one.reason} for one in placement.ranking.ruled_out
        ],
    }
    try:
        plan = fleet.launcher.preview(placement)
    except NoCapacity:
        if as_data:
            print(as_json(data), file=output)
        raise
    data.update(request=masked_request(plan), warnings=fleet.launcher.warnings(placement, plan))
    data["changes"] += plan.changes
    if as_data:
        print(as_json(data), file=output)
    else:
        print(plain_lines(_dry_run_text(placement, data)), file=output)
        for warning in data["warnings"]:
            say(f"warning: {warning}")


def _candidate_data(candidate: Candidate, snapshot: Snapshot) -> dict[str, Any]:
    (offer,) = records.exported(prices.EXPORT, [candidate.offer], ViewContext(snapshot))
    whole = {"price_per_hour": candidate.price_per_hour, "rent_per_hour": candidate.rent_per_hour}
    return (
        offer
        | {"nodes": candidate.task.nodes, "outlook": candidate.outlook, "pool": candidate.offer.pool}
        | {key: records.tidy(value) for key, value in whole.items()}
    )


def _dry_run_text(placement: Placement, data: dict[str, Any]) -> str:
    candidates = placement.candidates or list(filter(None, [placement.expected]))
    sections = [as_columns([_TITLES, *map(_candidate_cells, candidates[:MOST_CANDIDATES_SHOWN])])]
    lists = {
        "Ruled out:": [f"{one.provider}: {one.reason}" for one in placement.ranking.ruled_out],
        "Changed by policy and overlays:": data["changes"],
    }
    sections += ["\n  ".join([heading, *lines]) for heading, lines in lists.items() if lines]
    sections.append(f"Would send to {candidates[0].offer.provider}:\n{dump_yaml(data['request'])}")
    return "\n\n".join(sections)


def _candidate_cells(candidate: Candidate) -> list[str]:
    offer = candidate.offer
    gpus = describe_gpus(offer.gpus * candidate.task.nodes, offer.gpu_model)
    price = dollars(candidate.price_per_hour, "?")
    outlook = ADDS_NODES if candidate.adds_nodes else _OUTLOOKS[candidate.outlook]
    return [offer.provider, gpus, offer.place or "-", offer.tier, price, outlook]
