import os
import re
from pathlib import Path

import pytest

from gpufleet.deadline import Deadline
from gpufleet.errors import Cancelled
from gpufleet.providers.ssh import discover, polling
from gpufleet.providers.ssh.provider import SshProvider
from gpufleet.sdk.plugin import Search
from gpufleet.sdk.ssh import probe
from tests.lab.sshd import USERS
from tests.support.requirements import third_party
from tests.support.ssh_user import soon
from tests.support.waiting import wait_for


def states(node):
    return [card.state for card in node.cards]


def test_localhost_is_discovered_and_read_without_ssh(driver, ssh_user, tmp_path):
    (tmp_path / "bin/ssh").symlink_to("/bin/false")
    driver.set(1, {"utilization.gpu": "93 %", "memory.used": "20480 MiB"})
    [settings] = discover(Search()).values()
    node = ssh_user(*settings.hosts, rates={"H100-SXM": 2.5, "H100": 2, "A100": 1}).node()
    assert (node.status, node.gpu_model, node.cost_per_hour, node.cost_source) == (
        "ready",
        "H100-SXM",
        5,
        "rate",
    )
    assert states(node) == ["free", "used"]
    card = node.cards[1]
    assert (card.load, card.memory_used_gib, card.temperature_c, card.power_w) == (93, 20, 31, 70.25)
    assert ssh_user("localhost").node().cost_per_hour is None


def test_nothing_is_discovered_without_nvidia_smi(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert discover(Search()) == {}


def test_a_card_without_readings_is_counted_and_neither_idle_nor_free(driver, ssh_user):
    blanks = ("[N/A]", "[Insufficient Permissions]", "[Not Supported]", "N/A")
    driver.set(
        0, dict(zip(("utilization.gpu", "memory.used", "power.draw", "temperature.gpu"), blanks, strict=True))
    )
    node = ssh_user("localhost").node()
    card = node.cards[0]
    assert (card.state, card.load, card.memory_used_gib, card.power_w) == ("unknown", None, None, None)
    assert node.reason == "1 GPU unreadable"


@pytest.mark.parametrize("named", ["GPU1: 0000:C1:00.0", "GPU0000:C1:00.0"])
def test_a_lost_card_degrades_the_host_and_the_other_is_still_shown(driver, ssh_user, named):
    driver.set(1, {"lost": named})
    node = ssh_user("localhost").node()
    assert (node.status, node.raw_status, states(node)) == ("ready", "degraded", ["free", "unavailable"])
    assert node.fault.startswith("GPU 1 lost")


@pytest.mark.parametrize(
    ("field", "value", "fault"),
    [
        ("ecc.errors.uncorrected.volatile.total", "2", "uncorrected ECC errors: 2"),
        ("remapped_rows.pending", "Yes", "row remapping awaits a reset"),
        ("retired_pages.pending", "Yes", "page retirement awaits a reset"),
        ("clocks_throttle_reasons.hw_slowdown", "Active", "hardware slowdown"),
        ("gpu_recovery_action", "Reset", "the driver asks for: Reset"),
        ("temperature.gpu", "[GPU requires reset]", "needs a reset"),
    ],
)
def test_a_faulty_card_is_unavailable_even_while_in_use(driver, ssh_user, field, value, fault):
    driver.set(0, {field: value, "memory.used": "9000 MiB"})
    node = ssh_user("localhost").node()
    assert (states(node), node.cards[0].fault) == (["unavailable", "free"], fault)


def test_an_old_driver_is_asked_only_for_the_fields_that_it_knows(driver, ssh_user):
    driver.unknown_fields = {"gpu_recovery_action", "remapped_rows.pending", "remapped_rows.failure"}
    driver.set(0, {"ecc.errors.uncorrected.volatile.total": "1"})
    driver.set(1, {"remapped_rows.failure": "1"})
    faults = [card.fault for card in ssh_user("localhost").node().cards]
    assert faults == ["uncorrected ECC errors: 1", "row remapping failed"]


def test_a_driver_mismatch_leaves_the_count_unknown_or_as_remembered(driver, ssh_user):
    user = ssh_user("localhost")
    driver.fail(18, "Failed to initialize NVML: Driver/library version mismatch")
    node = user.node()
    assert (node.cards, "Reboot" in node.fault) == (None, True)
    driver.recover()
    user.node()
    driver.fail(18, "Failed to initialize NVML: Driver/library version mismatch")
    assert states(user.node()) == ["unavailable"] * 2


@pytest.mark.slow
def test_a_hung_nvidia_smi_is_reported_and_not_started_again(driver, ssh_user, monkeypatch):
    user = ssh_user("localhost")
    # This one shrugs off the kill, as a process that is stuck in the driver does.
    program = driver.folder.parent / "bin/nvidia-smi"
    program.rename(program.with_name("stuck"))
    program.write_text(f'#!/bin/sh\nsetsid -w {program.with_name("stuck")} "$@"\n')
    program.chmod(0o755)
    driver.hang()
    with monkeypatch.context() as impatient:
        impatient.setattr(probe, "SMI_SECONDS", 2)
        for _ in range(3):
            assert "hangs" in user.node().fault
    assert len(driver.calls) == 1
    driver.recover()
    wait_for(lambda: user.node().fault is None)


def test_a_damaged_job_folder_costs_nothing_else(driver, ssh_user, tmp_path):
    folder = tmp_path / "gpufleet-job-0123456789ab"
    folder.mkdir()
    (folder / "job.json").write_bytes(b"\xff{")
    (folder / "state").write_text("created 99999999999999\nruntime touch ran\nexit x")
    (tmp_path / "gpufleet-job-$(touch ran)").mkdir()
    inventory = ssh_user("localhost").inventory()
    assert [(job.name, job.status) for job in inventory.jobs] == [("0123456789ab", "failed")]
    assert states(inventory.nodes[0]) == ["free", "free"]


def capture_table(text, title):
    header, *rows = re.search(rf"# {title}.*\n.*\n#+\n((?:.+\n)+)", text)[1].splitlines()
    fields = [re.sub(r" \[.*", "", field).replace("_event_", "_throttle_") for field in header.split(", ")]
    return [dict(zip(fields, row.split(", "), strict=True)) for row in rows]


@pytest.mark.parametrize(
    ("capture", "phase", "model", "state", "load", "names"),
    [
        ("h100-80gb-hbm3__590.48.01", "idle", "H100-SXM", "free", 0, []),
        ("h100-80gb-hbm3__590.48.01", "load", "H100-SXM", "used", 100, ["memhog", "memhog", "gpu_burn"]),
        ("h100-mig__590.48.01", "idle", "H100-SXM", "unavailable", None, []),
        ("h100-mig__590.48.01", "load", "H100-SXM", "used", None, ["memhog", "memhog", "gpu_burn"]),
        (
            "geforce-rtx-4080-super__595.71.05",
            "load",
            "4080",
            "used",
            "any",
            ["kwin_wayland", "ffmpeg", "ffmpeg"],
        ),
    ],
)
def test_real_captures_are_read_right(driver, ssh_user, capture, phase, model, state, load, names):
    text = third_party(f"data/nvidia-smi/{capture}.txt").read_text()
    driver.cards = capture_table(text, rf"{phase} :: query-gpu \(csv")
    driver.processes = capture_table(text, f"{phase} :: query-compute-apps")
    driver.save()
    (driver.folder / "list").write_text(re.search(r"\$ nvidia-smi -L\n#+\n((?:.+\n)+)", text)[1])
    inventory = ssh_user("localhost").inventory()
    [node], [real] = inventory.nodes, driver.cards
    [card] = node.cards
    assert (model in node.gpu_model, card.state, node.fault) == (True, state, None)
    assert card.load == (float(real["utilization.gpu"].split()[0]) if load == "any" else load)
    assert card.memory_gib == pytest.approx(int(real["memory.total"].split()[0]) / 1024, abs=0.01)
    assert card.power_w == float(real["power.draw"].split()[0])
    assert [job.name.rpartition("-")[0] for job in inventory.jobs] == names
    slices = {"mig-3g.40gb": 1, "mig-2g.20gb": 1, "mig-1g.10gb": 2} if "mig" in capture else {}
    assert {kind.name: kind.total for kind in node.slices} == slices


def test_banners_and_noisy_logins_are_ignored_and_the_connection_is_reused(hosts, ssh_user):
    host = hosts.start(behind=hosts.start("bastion", 0))
    noise = "echo '7, GPU-x, Fake, 1, 1, 1, 1, 1, 1'; printf 'no newline \\377'; echo warning >&2"
    (host.home() / ".bashrc").write_text(f"{noise}\ntrap 'echo bye' EXIT\n")
    user = ssh_user("gpu-*")
    for _ in range(3):
        assert states(user.node()) == ["free"] * 4
    assert user.log(user.launch(command=("echo", "hi")), follow=True) == "hi\n"
    assert host.logins == 1
    user.provider.close()
    wait_for(lambda: "sshd: root" not in host.run("ps -e -o args="), "the connection to close")


def test_a_socket_folder_that_became_another_logins_is_not_used(hosts, ssh_user, own_temporary_folder):
    hosts.start()
    user = ssh_user("gpu-01")
    user.inventory()
    [first] = own_temporary_folder.iterdir()
    os.chown(first, USERS["team-a"], -1)
    assert user.node().status == "ready"
    assert len(list(own_temporary_folder.iterdir())) == 2
    os.chown(first, 0, -1)  # so that its connection is closed


def test_a_silent_host_is_down_with_its_last_cards_and_jobs_in_a_later_run(hosts, ssh_user):
    host = hosts.start()
    first = ssh_user("gpu-01", rates={"H100": 2})
    job = first.launch(command=("sleep", "1000"))
    host.go_silent()
    inventory = ssh_user("gpu-01", rates={"H100": 2}).inventory()
    [node] = inventory.nodes
    assert (node.status, states(node), node.cost_per_hour) == ("down", ["unavailable"] * 4, 8)
    assert node.status_since >= job.created_at
    assert "last seen" in node.reason
    assert [(known.id, known.status) for known in inventory.jobs] == [(job.id, "unknown")]
    assert "Connection refused" in inventory.partial
    host.come_back()
    wait_for(lambda: first.node().status == "ready")


def test_errors_name_the_fix_and_an_unknown_host_key_is_never_accepted(hosts, ssh_user):
    stranger, changed, locked = hosts.start_vm("stranger"), hosts.start("changed"), hosts.start("locked")
    hosts.alias("stranger", stranger.port)
    changed.change_host_key()
    (locked.folder / "authorized_keys").write_text("")
    hosts.alias("beyond", stranger.port, behind=locked)
    known = hosts.known_hosts.read_text()
    user = ssh_user("stranger", "changed", "locked", "beyond", ssh_config=hosts.config)
    checks = list(user.provider.checks(soon()))
    fixes = ["check the fingerprint", "ssh-keygen -R", "ssh-add", "ssh-add"]
    for check, fix in zip(checks, fixes, strict=True):
        assert check.outcome == "failed"
        assert fix in check.finding
    assert {node.cards for node in user.inventory().nodes} == {None}
    assert hosts.known_hosts.read_text() == known


def test_doctor_notices_two_names_for_one_machine_and_a_pattern_that_matches_nothing(hosts, ssh_user):
    hosts.alias("again", hosts.start().port)
    checks = list(ssh_user("gpu-01", "again", "tpu-*").provider.checks(soon()))
    assert [check.outcome for check in checks] == ["warning", "ok", "warning"]
    assert checks[1].finding == "gpu-01: 4 of 4 H100-SXM free"


@pytest.fixture
def sleeping_ssh(driver, tmp_path):
    """An ssh that never answers. Returns the ids of the processes that it has left so far."""
    (tmp_path / "bin/ssh").write_text(f"#!/bin/sh\nsleep 1000 &\necho $$ $! >>{tmp_path}/pids\nwait\n")
    (tmp_path / "bin/ssh").chmod(0o755)
    (tmp_path / "pids").touch()
    return lambda: (tmp_path / "pids").read_text().split()


def alive(pid):
    try:
        return " Z " not in Path(f"/proc/{pid}/stat").read_text()
    except OSError:
        return False


@pytest.mark.slow
def test_a_listing_returns_before_its_deadline_and_a_hung_ssh_is_reaped(sleeping_ssh, ssh_user):
    user, deadline = ssh_user("hung", "localhost"), Deadline(8)
    hung, local = user.provider.inventory(deadline).nodes
    assert (hung.status, hung.cards, "never seen" in hung.reason) == ("down", None, True)
    assert states(local) == ["free", "free"]
    user.provider.close()
    assert len(sleeping_ssh()) == 2
    wait_for(lambda: not any(map(alive, sleeping_ssh())), "ssh and its child to end")


def test_a_probe_that_times_out_is_reaped(sleeping_ssh, ssh_user, monkeypatch):
    monkeypatch.setattr(probe, "PROBE_SECONDS", 0.5)
    assert "Timed out" in ssh_user("hung").node().reason
    assert not any(map(alive, sleeping_ssh()[:1]))


def test_a_proxy_command_does_not_outlive_an_ssh_that_gave_up(sleeping_ssh, ssh_user, tmp_path):
    gives_up = f"#!/bin/sh\nsleep 1000 >/dev/null &\necho $! >>{tmp_path}/pids\nexit 255\n"
    (tmp_path / "bin/ssh").write_text(gives_up)
    assert ssh_user("hung").node().status == "down"
    [proxy] = sleeping_ssh()
    wait_for(lambda: not alive(proxy), "the proxy command to end")


def test_a_cancelled_listing_ends(sleeping_ssh, ssh_user):
    deadline = Deadline()
    deadline.cancel()
    with pytest.raises(Cancelled):
        ssh_user("hung").provider.inventory(deadline)


@pytest.mark.slow
def test_hung_hosts_cannot_use_up_the_turns_of_a_watch(sleeping_ssh, driver, ssh_user, monkeypatch):
    monkeypatch.setattr(polling, "PROBES_AT_ONCE", 2)
    monkeypatch.setattr(SshProvider, "refresh_seconds", 0.2)
    watch = ssh_user("hung-[1-4]", "localhost").provider.watch(soon())
    first = next(inventory for inventory in watch if inventory.nodes[-1].status == "ready")
    assert [node.status for node in first.nodes[:4]] == ["unknown"] * 4
    driver.set(0, {"utilization.gpu": "50 %"})
    later = next(inventory for inventory in watch if inventory.nodes[-1].cards[0].load == 50)
    assert later.nodes[0] is first.nodes[0]
    assert len(sleeping_ssh()) == 2 * 4


def test_a_launch_on_a_login_node_itself_warns_that_it_bypasses_slurm(driver, tmp_path, run):
    (tmp_path / "bin/sbatch").symlink_to("/bin/false")
    said = run("launch", "--provider", "local", "--gpus", "1", "--dry-run", "--", "true").err
    assert "not through Slurm" in said
