"""The code of docs/plugins.md, installed from outside the checkout and used as its users would."""

import os
import re
import shlex
import signal
import subprocess
import sys
import zipfile

import pytest

from gpufleet.fleet.opening import Options, open_fleet
from tests.fakes.nimbus import FakeNimbus
from tests.support.command import COMMAND, gpufleet
from tests.support.renting import soon
from tests.support.requirements import REPOSITORY
from tests.support.spending import Clock, configure, cut_off, finish, id_of, start
from tests.support.waiting import wait_for

PAGE = (REPOSITORY / "docs/plugins.md").read_text()
FILES = dict(re.findall(r"(?ms)^```\w+\n# (\S+)\n(.*?)^```$", PAGE))  # Each block begins with its path.
PACKAGE = [path for path in FILES if path.startswith("gpufleet_nimbus/")]
LAUNCH = ("launch", "--name", "train", "--gpus", "H100:2", "--yes")
PAIR = (*LAUNCH, "--nodes", "2", "--lease", "1h", "--", "sh", "-c", "echo rank $SKYPILOT_NODE_RANK")


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    project = tmp_path_factory.mktemp("project")
    (project / "gpufleet_nimbus").mkdir()
    for path in (*PACKAGE, "pyproject.toml"):
        (project / path).write_text(FILES[path])
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", project]
    subprocess.run(build, check=True, capture_output=True)
    return next(project.glob("dist/*.whl"))


@pytest.fixture
def nimbus(wheel, site, hosts, home, tmp_path, monkeypatch):
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site.folder)
    site.modules += ["gpufleet_nimbus", "gpufleet_nimbus.provider"]
    monkeypatch.chdir(tmp_path)
    with FakeNimbus(tmp_path / "vendor", hosts) as fake:
        configure(home, fake)
        yield fake


def listed(view):
    return gpufleet("--once", "--view", view, "--format", "json").json[view]


def ids(nimbus):
    return [id_of(nimbus, machine) for machine in nimbus.created]


def test_the_cloud_takes_about_a_hundred_lines():
    assert len(PACKAGE) == 2
    assert sum(len(FILES[path].splitlines()) for path in PACKAGE) <= 100


def test_a_machines_life_by_commands(nimbus):
    prices = gpufleet("--once", "--view", "prices", "--provider", "nimbus", "--format", "json").json["offers"]
    assert {(it["gpu_model"], it["price_per_hour"]) for it in prices} == {("H100-SXM", 5), ("L4", 0.8)}
    assert "Can read prices" in gpufleet("doctor").out
    gpufleet(*LAUNCH, "--", "sh", "-c", "expr 6000 + 42")
    assert gpufleet("logs", "train", "--follow").out == "6042\n"
    assert [(it["name"], it["gpu_model"], it["cost_per_hour"]) for it in listed("nodes")] == [
        ("train", "H100-SXM", 5)
    ]

    assert re.search(r"reboot +reboot a Nimbus machine", gpufleet("--help").out)
    assert "--yes" in gpufleet("reboot", "--help").out
    assert "--read-only" in gpufleet("--read-only", "reboot", "train", "--yes", expect=2).err
    assert "--yes" in gpufleet("reboot", "train", expect=2).err
    assert not nimbus.calls_of("reboot")
    rebooted = gpufleet("reboot", "train", "--yes")
    assert "Its disk is kept.\nNimbus is rebooting train." in rebooted.err
    assert len(nimbus.calls_of("reboot")) == 1

    gpufleet("down", "train", "--yes")
    assert (len(nimbus.created), nimbus.machines) == (1, {})


def test_a_machines_life_by_keys(nimbus, tmux):
    def shows(pattern):
        try:
            wait_for(lambda: re.search(pattern, tmux.screen), pattern)
        except AssertionError:
            print(tmux.screen)
            raise

    def press(*keys, then):
        for key in keys:
            tmux("send-keys", *([key] if key in ("Tab", "Enter", "Escape") else ["-l", key]))
        shows(then)

    def confirm(then):
        """A dialog drops a key that comes in the instant of its first paint, so this one is held down."""
        wait_for(lambda: "enter or esc cancel" not in tmux.screen or tmux("send-keys", "y"), "the answer")
        shows(then)

    tmux.open(shlex.join(["env", "-u", "COLUMNS", "-u", "LINES", *COMMAND, "--view", "prices"]), (120, 30))
    shows(r"5\.00 +nimbus")
    press("2", "n", then="Name")
    press("hi", "Tab", "H100:2", then=r"nimbus .*\$5\.00")
    press("Tab", "sh -c 'expr 6000 + 42; sleep 600'", "Enter", then=r"Launch hi\?")
    confirm(then="Launched hi")
    press("4", then=r"▌ *hi .* running")
    press("l", then="6042")
    press("Escape", then=r"▌ *hi .* running")
    press("2", "j", then="R reboot")
    press("R", then=r"(?s)Reboot hi\?.*Its disk is kept")
    assert not nimbus.calls_of("reboot")
    confirm(then="Nimbus is rebooting hi")
    press("x", then=r"Tear down hi\?")
    confirm(then="hi is gone")
    assert (len(nimbus.created), len(nimbus.calls_of("reboot")), nimbus.machines) == (1, 1, {})


def test_it_passes_the_contract_suite(nimbus, tmp_path):
    nimbus.add_machine("theirs")
    (tmp_path / "test_nimbus.py").write_text(FILES["test_nimbus.py"])
    variables = {**os.environ, "NIMBUS_TEST_URL": nimbus.base_url, "NIMBUS_API_KEY": nimbus.api_key}
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-v"], env=variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout
    assert "test_a_launch_is_listed_tailed_and_torn_down PASSED" in done.stdout
    assert (len(nimbus.created), [it.name for it in nimbus.machines.values()]) == (1, ["theirs"])


def test_selling_out_during_a_launch_rents_nothing(nimbus):
    nimbus.fail("launch", hook=lambda call: nimbus.set_stock(False))
    assert "Nimbus has no 2x H100-SXM left" in gpufleet(*LAUNCH, "--", "true", expect=1).err
    assert not nimbus.created


def test_one_launch_rents_two_machines_with_a_rank_and_a_lease_each(nimbus):
    launched = gpufleet(*PAIR)
    assert ("$10.00/h" in launched.err, launched.out.split()) == (True, ids(nimbus))
    assert [node["id"] for node in listed("nodes") if node["lease_expires_at"]] == ids(nimbus)
    assert [gpufleet("logs", it, "--follow").out for it in ids(nimbus)] == ["rank 0\n", "rank 1\n"]
    gpufleet("down", *ids(nimbus), "--yes")
    assert (len(nimbus.created), nimbus.machines) == (2, {})


def leases_end(nimbus):
    """An hour on, `reap` must leave nothing billing, and the journal must have followed each machine."""
    (clock := Clock()).skip(hours=2)
    with open_fleet(Options(), clock) as fleet:
        fleet.reaper.reap(soon())
    assert (len(nimbus.created), nimbus.machines) == (2, {})
    history = gpufleet("history", "--format", "json").json["history"]
    assert sorted(row["id"] for row in history if row["action"] == "launch") == ids(nimbus)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_both_machines_are_found_after_a_cut_before_the_vendors_answer(nimbus, number):
    cut_off(nimbus, "launch", number, *PAIR, after=True, expect=5)
    assert [node["id"] for node in listed("nodes") if node["lease_expires_at"]] == ids(nimbus)
    leases_end(nimbus)


def test_a_machine_that_is_listed_later_than_its_sibling_is_found_too(nimbus):
    cut_off(nimbus, "launch", signal.SIGKILL, *PAIR, after=True, expect=None)
    nimbus.unlisted.add(nimbus.created[0].id)
    assert [node["id"] for node in listed("nodes")] == ids(nimbus)[1:]
    nimbus.unlisted.clear()
    leases_end(nimbus)


def test_both_machines_are_named_after_a_cut_while_they_boot(nimbus):
    nimbus.boots = False
    process = start(*PAIR)
    wait_for(
        lambda: nimbus.created and nimbus.calls[-1].operation == "list_machines", "the wait for the boot"
    )
    process.send_signal(signal.SIGINT)
    assert f"gpufleet down {' '.join(ids(nimbus))}" in finish(process, expect=None).err
    leases_end(nimbus)


def test_a_class_with_only_an_inventory_is_a_plugin(site):
    (site.folder / "gpufleet_racks.py").write_text(FILES["gpufleet_racks.py"])
    site.register("racks", "gpufleet_racks:Racks")
    assert len(FILES["gpufleet_racks.py"].splitlines()) <= 30
    shown = [(node["id"], node["gpu_model"], node["gpus_free"]) for node in listed("nodes")]
    assert shown == [("racks/node/rack-1", "H100-SXM", 2), ("racks/node/rack-2", "L40S", 4)]
