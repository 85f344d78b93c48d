"""Writes a picture of every view and dialog, from the demo with a frozen clock: `make screenshots`.

`tests/tui/test_screenshots.py` compares the screens with these files.
"""

import argparse
import asyncio
import os
import tempfile
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, chdir, contextmanager
from datetime import UTC, datetime
from pathlib import Path
from unittest import mock

from gpufleet.errors import NoCapacity
from gpufleet.fleet.opening import Options, open_fleet
from gpufleet.providers.demo.provider import Cloud, DemoProvider
from gpufleet.tui.app import FleetApp
from gpufleet.tui.preferences import DisplayOptions
from gpufleet.tui.theme import palette_of
from gpufleet.tui.welcome import WelcomeApp
from screenshots.svg import as_svg
from tests.support.dashboard import User

FOLDER = Path(__file__).parent
SIZES = {"": (132, 38), "80x24": (80, 24)}  # by subfolder
MOMENT = datetime(2026, 6, 9, 14, 32, 7, tzinfo=UTC)
LOAD_SECONDS = 60
STILL_SECONDS = 0.5

_FORM = (
    "n|'lora-70b'|tab|'H100:8'|tab|'pip install peft'|ctrl+j|'torchrun train.py --epochs 3'"
    "|tab|tab|tab|tab|tab|'LR=2e-5'|tab|tab|'6h'|?queues"
)
_WAIT = (
    "n|'moe-port'|tab|'MI300X:8'|shift+tab|shift+tab|space|enter|?Launch moe-port|y"
    "|?Waiting for room for moe-port"
)
# Steps are separated by `|`. Each is a key's name, 'text to type' or ?text to wait for.
SHOTS = {
    "welcome": "?Welcome",
    "overview": "1",
    "nodes": "2|?h100-01",
    "gpus": "3|?H100-SXM",
    "jobs": "4|?pretrain-34b",
    "prices": "5|?podbay",
    "problems": "6|?scratch-7",
    "groups": "7|?pretraining",
    "queues": "8|?BORROWED",
    "timeline": "9|?job-started",
    "event": "9|'/kind:job-oom'|enter|?job-oom|enter|?Events",
    "usage": "0|?GPU-hours",
    "snooze": "6|'/scratch-7'|enter|Z|'3d waiting for the dataset'",
    "yaml": "4|'/pretrain-34b'|enter|y|?straggler",
    "refusal": "4|'/pretrain-34b'|enter|o|?takes a node",
    "drain": "2|'/h100-11'|enter|D|?Why drain|'XID 79, ticket 4711'|enter|?Drain h100-11?",
    "providers": "p|?Providers",
    "details": "4|'/pretrain-34b'|enter|d|?30m ago",
    "waiting": "4|'/sft-70b'|enter|d|?sft-70b",
    "array": "4|'/galaxy-survey'|enter|enter|?RANK",
    "help": "'?'|?Follow the log",
    "filter": "2|'/h100 card:free'",
    "palette": "2|'/lora-tuner'|enter|':s'|?Commands",
    "logs": "4|'/pretrain-34b'|enter|l|r|r|r|?retransmitting",
    "launch": _FORM,
    "launch-preview": f"{_FORM}|ctrl+p|?What would be sent",
    "launch-confirm": f"{_FORM}|enter|?Launch lora-70b?",
    "launch-open": "n|?best first|ctrl+o|?train.yaml",
    "launch-save": "n|?best first|ctrl+s|?Name the file",
    "launch-refused": "n|'embed'|tab|'A10'|enter|?Launch embed?|y|?was not launched",
    "launch-waiting": _WAIT,
    "quit": f"{_WAIT}|escape|?under way|q|?Quit now?",
    "stop": "2|'/lora-tuner'|enter|S|?Stop lora-tuner?",
    "teardown": "2|'/scratch-7'|enter|x|?Tear down scratch-7?",
    "lease": "4|'/distill-8b'|enter|e|?Lease of distill-8b",
    "forward": "4|'/distill-8b'|enter|f|?Forward a port of distill-8b",
}


@contextmanager
def _fixed_surroundings() -> Iterator[None]:
    try:
        with (
            tempfile.TemporaryDirectory() as home,
            chdir(home),
            mock.patch.dict(os.environ, {"HOME": home, "TZ": "UTC", "COLORTERM": "truecolor"}, clear=True),
            mock.patch.object(DemoProvider, "clock", MOMENT.timestamp),
            mock.patch("secrets.token_hex", return_value="5eed0c0ffee1"),
            mock.patch.object(
                Cloud, "submit", side_effect=NoCapacity("the last machine has just been taken")
            ),
            mock.patch(
                "gpufleet.tui.welcome.default_config_path", return_value="~/.config/gpufleet/config.yaml"
            ),
        ):
            time.tzset()
            for name in ("serve.yaml", "train.yaml"):
                Path(name).write_text("run: python main.py")
            yield
    finally:
        time.tzset()


@asynccontextmanager
async def staged(name: str, theme: str = "dark") -> AsyncIterator[User]:
    """The dashboard, after the steps of one shot."""
    demo = name != "welcome"
    with _fixed_surroundings(), open_fleet(Options(demo=demo), clock=lambda: MOMENT) as fleet:
        if demo:
            fleet.collect(LOAD_SECONDS, offers=True, load=True)
        app = FleetApp(fleet, DisplayOptions()) if demo else WelcomeApp(fleet, ascii=False)
        app.theme = theme
        async with app.run_test(size=SIZES[""]) as pilot:
            user = User(pilot)
            await user.sees("scratch-7" if demo else "")
            await follow(user, SHOTS[name])
            yield user


async def follow(user: User, steps: str) -> None:
    for step in steps.split("|"):
        if step.startswith("?"):
            await user.sees(step[1:])
        else:
            user.type_ahead(*(step.strip("'") if step.startswith("'") else [step]))
            await user.pilot.pause()


def picture(user: User) -> str:
    """Textual's own export loads its font from the network."""
    return as_svg(user.strips, palette_of(user.app).background)


async def still_picture(user: User) -> str:
    svg = None
    while svg != (svg := picture(user)):
        await user.pilot.pause(STILL_SECONDS)
    return svg


async def take(name: str, theme: str, folder: Path, sizes: dict[str, tuple[int, int]]) -> None:
    async with staged(name, theme) as user:
        for subfolder, size in sizes.items():
            await user.pilot.resize_terminal(*size)
            svg = await still_picture(user)
            (folder / subfolder).mkdir(parents=True, exist_ok=True)
            (folder / subfolder / f"{name}.svg").write_text(svg, encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(SHOTS)}; default: all")
    parser.add_argument("--theme", choices=("dark", "light"), default="dark")
    parser.add_argument("--folder", type=Path, default=FOLDER)
    parser.add_argument("--wide", action="store_true", help="160x45 in place of the usual large size")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(SHOTS):
        parser.error(f"no such picture: {', '.join(sorted(unknown))}")
    sizes = SIZES | ({"": (160, 45)} if arguments.wide else {})
    for name in arguments.names or SHOTS:
        asyncio.run(take(name, arguments.theme, arguments.folder.resolve(), sizes))
        print(name)


if __name__ == "__main__":
    main()
