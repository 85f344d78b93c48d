"""Vast's own CLI against the fake. It exits 0 after an error, so its output and its calls are checked."""

import json
import subprocess

import pytest

from tests.lab.tools import Unavailable, vast_cli
from tests.support.renting import launch, only_node, soon
from tests.support.requirements import missing

pytestmark = pytest.mark.slow


@pytest.fixture
def vastai(vast, tmp_path):
    try:
        program = vast_cli()
    except Unavailable as needed:
        missing(needed)
    # It asks its default host whatever --url says, unless VAST_URL is set.
    variables = {"VAST_URL": vast.base_url, "VAST_API_KEY": vast.api_key, "VASTAI_NO_UPDATE_CHECK": "1"}

    def run(*arguments):
        before = len(vast.calls)
        done = subprocess.run(
            [program, *map(str, arguments), "--url", vast.base_url],
            env={"HOME": str(tmp_path), **variables},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        statuses = {call.reply.status for call in vast.calls[before:]}
        assert (done.returncode, statuses) == (0, {200}), (done.stderr, vast.calls[before:])
        return done.stdout

    return run


def test_the_vendors_cli_does_a_machines_whole_life_on_the_fake(vast, vastai, folders):
    provider = vast.provider(folders)
    found = json.loads(vastai("search", "offers", "gpu_name=H100_SXM num_gpus=8", "--storage", 50, "--raw"))
    ours = next(it for it in provider.offers(soon(), 8) if it.tier == "on-demand")
    assert [(str(it["id"]), it["dph_total"]) for it in found] == [(ours.key, ours.price_per_hour)]
    flags = [
        "--image",
        "example/trainer:1",
        "--disk",
        50,
        "--ssh",
        "--direct",
        "--cancel-unavail",
        "--label",
        "box",
    ]
    key = json.loads(vastai("create", "instance", ours.key, *flags, "--onstart-cmd", "true", "--raw"))[
        "new_contract"
    ]
    node = only_node(provider)
    assert vastai("ssh-url", key).strip() == f"ssh://root@{node.ssh.host}:{node.ssh.port}"
    vastai("label", "instance", key, "renamed")
    vastai("stop", "instance", key)
    node = only_node(provider)
    assert (node.name, node.status) == ("renamed", "stopped")
    assert "renamed" in vastai("show", "instances")
    vastai("start", "instance", key)
    assert json.loads(vastai("show", "instance", key, "--raw"))["actual_status"] == "running"
    vastai("destroy", "instance", key, "--yes")
    assert not vast.machines
    launch(provider, ours)
    theirs, mine = (call.body for call in vast.calls_of("launch"))
    assert {name: theirs[name] for name in mine if name not in ("image", "label", "onstart")} == {
        name: value for name, value in mine.items() if name not in ("image", "label", "onstart")
    }
