"""A machine and a bastion, each with its own network, users and sshd. Only the machine can connect."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress

import pytest

from tests.lab.sshd import SYSTEM_PATH, USERS
from tests.support.command import COMMAND, Ran, checked, write_config
from tests.support.requirements import REPOSITORY, missing
from tests.support.waiting import wait_for

BASTION, DESK = "198.51.100.1", "198.51.100.2"  # on the wire between them, and nowhere else
# They may read this checkout and its Python, wherever those are. It gives no right to write.
MAY_READ = ("--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search")
LAUNCH = ("launch", "--name", "train", "--gpus", "1", "--yes")
ON_THE_DESK = (*LAUNCH, "--machine", "desk")


class Office:
    """team-a owns the desk. From the bastion, team-b cannot log in to it."""

    def __init__(self, hosts):
        self.bastion = hosts.start("bastion", 0, own_network=True)
        self.desk = hosts.start("desk", 2, own_network=True)
        self.desk.wire_to(self.bastion, BASTION, DESK)
        self._joins = []
        self.said = self.desk.folder / "join.log"
        way = f"Host bastion\nHostName {BASTION}\nPort {self.bastion.port}\n"
        for host, user in ((self.desk, "team-a"), (self.desk, "team-b"), (self.bastion, "team-a")):
            folder = host.home(user) / ".ssh"
            folder.mkdir()
            shutil.copy(hosts.key, folder / "id_ed25519")
            (folder / "known_hosts").write_text(
                f"[{BASTION}]:{self.bastion.port} {self.bastion.public_host_key}"
            )
            (folder / "config").write_text(f"{way}Host *\nForwardAgent yes\nStrictHostKeyChecking no\n")
        team = self.bastion.folder / "team.yaml"
        team.write_text(f"team: {{store: {self.bastion.shared}/store}}\nproviders: {{}}\n")
        self.bastion.run(f"install -d -m 2770 -g 61100 {self.bastion.shared}/store")
        for user in ("team-a", "team-b"):
            write_config(self.bastion.home(user), {}, include=team)
            for host in (self.bastion, self.desk):
                host.run(f"chown -R {USERS[user]} {host.home(user)}")

    def _as(self, host, user, *command):
        identity = (f"--reuid={USERS[user]}", f"--regid={USERS[user]}", "--groups=61100", *MAY_READ)
        own = {"HOME": str(host.home(user)), "GPUFLEET_RUNTIME_DIR": f"{host.home(user)}/runtime"}
        argv = [*host.entering(), "setpriv", *identity, *map(str, command)]
        return {"args": argv, "env": host.environment | own, "stdin": subprocess.DEVNULL, "umask": 0o077}

    def run(self, user, *arguments, expect=0, on=None, agent=False):
        call = self._as(on or self.bastion, user, *COMMAND, *arguments)
        if agent:
            socket = self.bastion.shared / "agent"
            self.bastion.run(f"ssh-agent -a {socket} >/dev/null 2>&1; chmod 666 {socket}")
            call["env"]["SSH_AUTH_SOCK"] = str(socket)
        done = subprocess.run(**call, capture_output=True, text=True)
        return checked(Ran(done.returncode, done.stdout, done.stderr), expect)

    def joining(self):
        return ("join", "bastion", "--name", "desk", "--port", self.desk.port, "--heartbeat", 3)

    def join(self):
        with self.said.open("w") as log:
            call = self._as(self.desk, "team-a", *COMMAND, *self.joining())
            self._joins.append(subprocess.Popen(**call, stdout=log, stderr=log, start_new_session=True))
        wait_for(lambda: self.said.read_text().endswith("\n"), "its first word")
        assert self.said.read_text() == "desk has joined bastion.\n"
        return self._joins[-1]

    def listing(self, user):
        return self.run(user, "--once", "--format", "json", expect=None).json

    def await_status(self, status, user="team-b"):
        return wait_for(lambda: (it := self.listing(user))["nodes"][0]["status"] == status and it, status)

    def leave(self):
        for process in self._joins:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)
            process.wait()


@pytest.fixture
def office(hosts):
    if not shutil.which("ip", path=SYSTEM_PATH):
        missing("iproute2")
    office = Office(hosts)
    yield office
    office.leave()


def test_a_machine_joins_runs_a_job_is_cut_off_and_comes_back_with_its_log(office):
    desk, bastion = office.desk, office.bastion
    listening = [host.run("ss -Hltn") for host in (desk, bastion)]
    office.join()
    assert "refused" in bastion.run(f"busybox nc -w 5 {DESK} {desk.port} 2>&1 || true")
    assert [host.run("ss -Hltn") for host in (desk, bastion)] == listening
    assert bastion.run(f"cd {bastion.shared}/gpufleet-machine-desk; stat -c %a . heartbeat") == "755\n644\n"
    desk.driver.set(1, {"utilization.gpu": "55 %"})
    wait_for(lambda: [card["load"] for card in office.listing("team-b")["gpus"]] == [0, 55], "its load")
    assert (desk.logins, "team-b" in (desk.folder / "sshd.log").read_text()) == (0, False)

    script = "echo before; until [ -e ~/cut ]; do sleep 0.1; done; echo during; touch ~/written; sleep 1000"
    program = ("--", "sh", "-c", script)
    assert "--machine desk" in office.run("team-a", *LAUNCH, *program, expect=1).err
    assert "--machine desk" in office.run("team-a", *LAUNCH, "--queue", "desk", *program, expect=1).err
    assert "joined by team-a" in office.run("team-a", *ON_THE_DESK, *program).err
    assert wait_for(lambda: office.run("team-a", "logs", "train").out) == "before\n"
    wait_for(lambda: [job["status"] for job in office.listing("team-b")["jobs"]] == ["running"], "its job")
    assert len(desk.run(f"ss -Htn state established dst {BASTION}").splitlines()) == 1

    desk.run("ip link set dev uplink down")
    (desk.home("team-a") / "cut").touch()
    wait_for((desk.home("team-a") / "written").exists)
    listing = office.await_status("down")
    assert "missed three heartbeats (last seen " in listing["nodes"][0]["reason"]
    assert (listing["totals"]["gpus_unavailable"], listing["jobs"][0]["status"]) == (2, "unknown")
    office.run("team-b", "ls")
    office.run("team-a", "ls", expect=3)
    assert "desk is down" in office.run("team-a", *ON_THE_DESK, *program, expect=1).err
    wait_for(lambda: "Trying again" in office.said.read_text(), "it to notice")

    desk.run("ip link set dev uplink up")
    office.await_status("ready", "team-a")
    assert office.run("team-a", "logs", "train").out == "before\nduring\n"
    office.run("team-a", "down", "train", "--yes")
    assert office.listing("team-a")["jobs"] == []
    assert desk.logins > 0


def test_a_name_is_bound_to_its_login_and_host_key_until_it_is_forgotten(office):
    joined, desk = office.join(), office.desk
    assert "belongs to the login team-a" in office.run("team-b", *office.joining(), on=desk, expect=2).err
    assert "Ask team-a" in office.run("team-b", "forget", "desk", "--yes", expect=1).err
    assert (
        "no machine named dsek"
        in office.run("team-a", *LAUNCH, "--machine", "dsek", "--", "true", expect=1).err
    )
    assert "refused the login" in office.run("team-b", *ON_THE_DESK, "--", "true", expect=1).err
    agent = office.run("team-a", "ssh", "desk", "--", "sh", "-c", "echo [$SSH_AUTH_SOCK]", agent=True)
    assert agent.out == "[]\n"

    desk.change_host_key()
    assert "host key of desk has changed" in office.run("team-a", *ON_THE_DESK, "--", "true", expect=1).err
    assert "IDENTIFICATION HAS CHANGED" in office.run("team-a", "ssh", "desk", expect=None).err
    assert "bound to another host key" in office.run("team-a", *office.joining(), on=desk, expect=2).err

    office.run("team-a", "forget", "desk", "--yes")
    assert (joined.wait(), "desk was removed" in office.said.read_text()) == (2, True)
    assert not list(office.bastion.shared.glob("gpufleet-machine-*"))
    office.join()
    (task := office.bastion.shared / "task.yaml").write_text(
        "resources: {infra: joined/desk}\nrun: echo ran\n"
    )
    assert office.run("team-a", "launch", task, "--yes", "--follow").out.endswith("ran\n")


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (("bastion", "--name", "../etc"), "cannot name a machine"),
        (("bastion", "--name", "localhost"), "cannot name a machine"),
        (("a;b", "--name", "desk"), "is not a host name"),
        (("bastion", "--name", "desk", "--port", "70000"), "is not a port"),
        (("bastion", "--demo"), "neither --demo"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_connected_to(run, arguments, said):
    assert said in run("join", *arguments, expect=2).err


def test_a_bastion_that_forwards_nothing_and_a_machine_without_sshd_say_so(office):
    office.bastion.configure_sshd("AllowStreamLocalForwarding no")
    assert (
        "AllowStreamLocalForwarding" in office.run("team-a", *office.joining(), on=office.desk, expect=1).err
    )
    office.desk.go_silent()
    assert "No sshd answers" in office.run("team-a", *office.joining(), on=office.desk, expect=1).err


@pytest.mark.parametrize(
    "heartbeat",
    [
        "{",
        '{"version": 2}',
        '{"every_seconds": 1e9, "report": {}}',
        '{"every_seconds": 300, "report": {"jobs": [{"launch_id": "a", "record": {"name": "a"}, '
        '"status": "running", "created": 1e30}]}}',
        None,  # a pipe
    ],
)
def test_a_heartbeat_that_cannot_be_read_costs_only_its_machine(run, tmp_path, monkeypatch, heartbeat):
    monkeypatch.setenv("GPUFLEET_HOST_FOLDER", str(tmp_path))
    for name, text in (
        ("bad", heartbeat),
        ("good", '{"every_seconds": 300, "report": {"cards": [{"index": 0}]}}'),
    ):
        (folder := tmp_path / f"gpufleet-machine-{name}").mkdir()
        (folder / "known_hosts").touch()
        os.mkfifo(folder / "heartbeat") if text is None else (folder / "heartbeat").write_text(text)
    nodes = run("--provider", "joined", "--once", "--format", "json").json["nodes"]
    assert [(node["name"], node["status"]) for node in nodes] == [("bad", "down"), ("good", "ready")]


def test_systemd_accepts_the_unit(tmp_path):
    if not shutil.which("systemd-analyze"):
        missing("systemd-analyze")
    unit = (REPOSITORY / "examples/gpufleet-join@.service").read_text()
    (path := tmp_path / "gpufleet-join@bastion.service").write_text(
        unit.replace("%h/.local/bin/gpufleet", sys.executable)
    )
    done = subprocess.run(["systemd-analyze", "verify", path], capture_output=True, text=True)
    assert (done.returncode, [it for it in done.stderr.splitlines() if path.name in it]) == (0, [])
