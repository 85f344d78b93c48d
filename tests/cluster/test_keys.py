"""A job's life, by keys alone."""

import re
import shlex

import pytest

from gpufleet.fleet.opening import Options, open_fleet
from tests.lab.image import IMAGE
from tests.support.command import COMMAND
from tests.support.dashboard import dashboard
from tests.support.waiting import wait_for

SCRIPT = ["trap exit TERM # two more lines", "CTRL+J", "expr 6000 + 42", "CTRL+J", "sleep 600 & wait"]
TMUX_NAMES = {"TAB": "Tab", "ENTER": "Enter", "ESCAPE": "Escape", "CTRL+J": "C-j"}
# What to type, and what the screen then shows. A word in capitals is a key's name.
STEPS = [
    (["2"], r"worker .* 0/4"),
    (["n"], r"Free now"),
    (["hi", "TAB", "L4:2", "TAB", *SCRIPT, "ENTER"], r"Launch hi\?"),
    (["y"], r"Launched hi"),
    ([], r"worker .* 2/4"),
    (["4"], r"▌ *hi .* running"),
    (["l"], r"6042"),
    (["ESCAPE"], r"▌ *hi .* running"),
    (["x"], r"Tear down hi\?"),
    (["y"], r"hi is gone"),
    (["2"], r"worker .* 0/4"),
]


@pytest.fixture(autouse=True)
def configured(cluster, worker, namespace, use_cluster, tmp_path, monkeypatch):
    use_cluster(namespace=namespace, default_image=IMAGE)
    monkeypatch.chdir(tmp_path)


async def test_under_the_pilot(cluster):
    async with dashboard(open_fleet(Options())) as user:
        for keys, shown in STEPS:
            for key in keys:
                await (user.press(key.lower()) if key in TMUX_NAMES else user.type(key))
            await user.until(lambda shown=shown: re.search(shown, user.text))


def test_in_tmux(cluster, tmux):
    tmux.open(shlex.join(COMMAND), (120, 30))
    wait_for(lambda: "4 GPUs" in tmux.screen, "the dashboard")
    for keys, shown in STEPS:
        for key in keys:
            tmux("send-keys", *([TMUX_NAMES[key]] if key in TMUX_NAMES else ["-l", key]))
        wait_for(lambda shown=shown: re.search(shown, tmux.screen), shown)
