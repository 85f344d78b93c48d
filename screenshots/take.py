"""Writes a picture of every view and dialog, from the demo with a frozen clock: `make screenshots`."""

import argparse
import asyncio
import os
import tempfile
import time
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from textual.pilot import Pilot
from textual.strip import Strip

from gpufleet.fleet.opening import Options, open_fleet
from gpufleet.providers.demo.provider import DemoProvider
from gpufleet.tui.app import FleetApp
from gpufleet.tui.options import DisplayOptions
from gpufleet.tui.theme import palette_of
from screenshots.svg import as_svg

MOMENT = datetime(2026, 6, 9, 14, 32, 7, tzinfo=UTC)
PATIENCE_SECONDS = 60
SETTLE_SECONDS = 0.4


class Shot(NamedTuple):
    script: str  # separated by `|`: a key's name, 'text to type' or ?text to wait for
    shows: str  # the picture is taken once this is on the screen


_FORM = "n|'lora-70b'|tab|'H100:8'|tab|'torchrun train.py --epochs 3'|tab|tab|tab|'LR=2e-5'|tab|tab|'6h'"
_WAIT = "n|'moe-port'|tab|'MI300X:8'|shift+tab|shift+tab|space|enter|?Launch moe-port|y"
SHOTS = {
    "overview": Shot("1", "scratch-7"),
    "nodes": Shot("2", "h100-01"),
    "gpus": Shot("3", "H100-SXM"),
    "jobs": Shot("4", "pretrain-34b"),
    "prices": Shot("5", "podbay"),
    "problems": Shot("6", "scratch-7"),
    "groups": Shot("7", "pretraining"),
    "details": Shot("4|'/pretrain-34b'|enter|d", "30m ago"),
    "waiting": Shot("4|'/sft-70b'|enter|d", "sft-70b"),
    "help": Shot("'?'", "Follow the log"),
    "logs": Shot("4|'/pretrain-34b'|enter|l|r|r|r", "retransmitting"),
    "launch": Shot(_FORM, "queues"),
    "launch-preview": Shot(f"{_FORM}|ctrl+p", "What would be sent"),
    "launch-confirm": Shot(f"{_FORM}|enter", "Launch lora-70b?"),
    "launch-open": Shot("n|ctrl+o", "Open a task"),
    "launch-waiting": Shot(_WAIT, "Waiting for room for moe-port"),
    "stop": Shot("2|'/lora-tuner'|enter|S", "Stop lora-tuner?"),
    "teardown": Shot("2|'/scratch-7'|enter|x", "Tear down scratch-7?"),
    "lease": Shot("4|'/distill-8b'|enter|e", "Lease of distill-8b"),
}


async def take(name: str, size: tuple[int, int], theme: str) -> str:
    with open_fleet(Options(demo=True), clock=lambda: MOMENT) as fleet:
        fleet.collect(PATIENCE_SECONDS, offers=True, load=True)
        app = FleetApp(fleet, DisplayOptions())
        app.theme = theme
        async with app.run_test(size=size) as pilot:
            await wait_to_see(pilot, "scratch-7")
            for step in SHOTS[name].script.split("|"):
                await perform(pilot, step)
            await wait_to_see(pilot, SHOTS[name].shows)
            return as_svg(screen_of(app), palette_of(app).background)


async def perform(pilot: Pilot[None], step: str) -> None:
    if step.startswith("?"):
        await wait_to_see(pilot, step[1:])
    else:
        await pilot.press(*(step.strip("'") if step.startswith("'") else [step]))


async def wait_to_see(pilot: Pilot[None], text: str) -> None:
    give_up = time.monotonic() + PATIENCE_SECONDS
    while not any(text in strip.text for strip in screen_of(pilot.app)):
        if time.monotonic() > give_up:
            raise SystemExit(f"{text!r} never appeared on the screen")
        await pilot.pause(SETTLE_SECONDS)
    await pilot.pause(SETTLE_SECONDS)


def screen_of(app: FleetApp) -> list[Strip]:
    with app._context():  # Textual's public export is an SVG that loads its font from the network.
        return app.screen._compositor.render_strips()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(SHOTS)}; default: all")
    parser.add_argument("--size", nargs=2, type=int, default=(132, 38), metavar=("COLUMNS", "ROWS"))
    parser.add_argument("--theme", choices=("dark", "light"), default="dark")
    parser.add_argument("--folder", type=Path, default=Path(__file__).parent)
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(SHOTS):
        parser.error(f"no such picture: {', '.join(sorted(unknown))}")
    for name in arguments.names or SHOTS:
        with (
            tempfile.TemporaryDirectory() as home,
            mock.patch.dict(os.environ, {"HOME": home, "TZ": "UTC", "COLORTERM": "truecolor"}, clear=True),
            mock.patch.object(DemoProvider, "clock", MOMENT.timestamp),
            mock.patch("secrets.token_hex", return_value="5eed0c0ffee1"),
        ):
            time.tzset()
            svg = asyncio.run(take(name, tuple(arguments.size), arguments.theme))
        (path := arguments.folder / f"{name}.svg").write_text(svg, encoding="utf-8")
        print(path)


if __name__ == "__main__":
    main()
