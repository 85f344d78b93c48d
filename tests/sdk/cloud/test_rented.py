from pathlib import Path
from unittest.mock import Mock

import pytest
from msgspec.structs import replace

from gpufleet.errors import ProviderError, Rejected, Uncertain
from gpufleet.model import Inventory, Launched, Node, Offer, Pool, Task, cards
from gpufleet.sdk.cloud import VmCloud, rented
from gpufleet.sdk.plugin import Settings
from gpufleet.sdk.protocols import LogOptions
from gpufleet.sdk.ssh.keys import Keys, Login, same_key
from gpufleet.secret import Secret
from gpufleet.tasks.bundle import pack
from tests.lab.image import IMAGE
from tests.lab.sshd import new_key
from tests.support.ssh_user import soon
from tests.support.waiting import wait_for

ADDRESS = "192.0.2.1"
LAUNCH_ID = "0123456789ab"
OFFER = Offer(provider="acme", key="big", gpu_model="H100-SXM", gpus=2)
LAUNCHED = Launched(kind="node", key="vm-1", name="train")


class AcmeSettings(Settings, frozen=True, kw_only=True):
    ssh_key: Path | None = None


class Acme(VmCloud):
    """A vendor whose listing is `self.listed`, after whatever is in `self.first`."""

    def __init__(self, folders, *listed):
        super().__init__("acme", AcmeSettings(), folders)
        self.first, self.listed, self.terminated = [], list(listed), []

    def machines(self, deadline):
        nodes = self.first.pop(0) if self.first else self.listed
        if isinstance(nodes, Exception):
            raise nodes
        return Inventory(nodes=nodes)

    def launch_request(self, task, offer, launch_id):
        return {"type": offer.key}

    def create_machines(self, plan, public_key, deadline):
        return [node.key for node in self.listed]

    def terminate_machine(self, node, deadline):
        self.terminated.append(node.key)


def vm(key="vm-1", **fields):
    usual = {"name": "train", "address": ADDRESS, "cards": cards(used=2), "rented": True}
    return Node(provider="acme", key=key, **{**usual, **fields})


@pytest.fixture(autouse=True)
def brisk(monkeypatch):
    monkeypatch.setattr(rented, "BOOT_POLL_SECONDS", 0.01)
    monkeypatch.setattr(rented, "KNOWN_HOST_SECONDS", 60)


@pytest.fixture
def cloud(folders):
    made = []

    def make(*nodes):
        made.append(Acme(folders, *nodes))
        return made[-1]

    yield make
    for provider in made:
        provider.close()


def rent(hosts, provider, **options):
    machine = hosts.start_vm(ADDRESS, 2, **options)
    machine.authorize(provider.keys.public_key(soon()))
    return machine


def hand_over(provider, **fields):
    steps = []
    plan = provider.plan(Task(name="train", **fields), OFFER, LAUNCH_ID)
    provider.hand_over(plan, LAUNCHED, None, lambda step, fraction=None: steps.append(step), soon())
    return steps


def follow(provider, job):
    return b"".join(provider.logs(job, job.replicas[0], LogOptions(follow=True), soon())).decode()


def test_a_later_run_reads_the_log_and_exit_code_of_a_job_that_was_handed_over(hosts, cloud):
    first = cloud(vm())
    rent(hosts, first)
    first.first = [[], ProviderError("429"), [vm(status="starting", address=None)]]
    steps = hand_over(
        first, run='echo "$WORD $TOKEN"; exit 3', env={"WORD": "hi"}, secrets={"TOKEN": Secret("x")}
    )
    first.close()
    assert [step.split(" (")[0] for step in steps[2:5]] == [
        "Waiting for train to boot",
        "Waiting for SSH on train",
        "Starting the job",
    ]

    later = cloud(vm())
    [job] = later.inventory(soon()).jobs
    assert follow(later, job) == "hi x\n"
    [job] = wait_for(lambda: [job for job in later.inventory(soon()).jobs if job.finished])
    assert (job.name, job.status, job.exit_code, job.launch_id) == ("train", "failed", 3, LAUNCH_ID)


def cluster_of(cloud, *addresses, max_nodes=2):
    provider = cloud(*(vm(f"vm-{rank}", address=address) for rank, address in enumerate(addresses)))
    provider.pools = [Pool(name="spot", payment="spot"), Pool(payment="rented", max_nodes=max_nodes)]
    return provider


def test_one_launch_rents_several_machines_and_gives_each_its_rank_peers_and_files(hosts, cloud, tmp_path):
    provider = cluster_of(cloud, "192.0.2.1", "192.0.2.2")
    provider.peer_address = lambda node: node.address.replace("192.0.2.", "127.0.0.")
    for node in provider.listed:
        hosts.start_vm(node.address, 2).authorize(provider.keys.public_key(soon()))
    (tmp_path / "code").mkdir()
    (tmp_path / "code/word").write_text("hi")
    run = "echo $(cat word) $SKYPILOT_NODE_RANK/$SKYPILOT_NUM_NODES $MASTER_ADDR $SKYPILOT_NODE_IPS"
    task = Task(name="train", nodes=2, gpus=2, run=run, workdir=tmp_path / "code")
    plan = provider.plan(task, OFFER, LAUNCH_ID)
    launched = provider.submit(plan, soon())
    assert [(one.key, one.name) for one in (launched, *launched.siblings)] == [
        ("vm-0", "train"),
        ("vm-1", "train-1"),
    ]
    provider.hand_over(plan, launched, pack(task, tmp_path, Mock(), soon()), Mock(), soon())
    inventory = provider.inventory(soon())
    assert inventory.pools == provider.pools
    assert [follow(provider, job) for job in inventory.jobs] == [
        f"hi {rank}/2 127.0.0.1 127.0.0.1 127.0.0.2\n" for rank in range(2)
    ]


def test_a_job_spans_no_more_machines_than_its_pool_allows(cloud):
    provider = cluster_of(cloud)
    with pytest.raises(Rejected, match="at most 2 nodes"):
        provider.plan(Task(name="a", nodes=3), OFFER, LAUNCH_ID)
    for offer in (replace(OFFER, tier="spot"), replace(OFFER, pool="spot")):
        with pytest.raises(Rejected, match="on one node"):
            provider.plan(Task(name="a", nodes=2), offer, LAUNCH_ID)


def test_too_few_machines_are_reported_as_rented_and_start_no_job(cloud):
    provider = cluster_of(cloud, ADDRESS)
    plan = provider.plan(Task(name="a", nodes=2, run="true"), OFFER, LAUNCH_ID)
    launched = provider.submit(plan, soon())
    with pytest.raises(ProviderError, match=r"created 1 machine, and the task needs 2.*bills"):
        provider.hand_over(plan, launched, None, Mock(), soon())
    with pytest.raises(Uncertain, match="gave no id"):
        cluster_of(cloud).submit(plan, soon())


def test_a_container_gets_the_whole_machine(hosts, cloud):
    provider = cloud(vm())
    rent(hosts, provider, image=True)
    hand_over(provider, image=IMAGE, command=("env",))
    assert "LAB_GPU_all=yes" in follow(provider, provider.inventory(soon()).jobs[0])


def test_a_vendor_that_boots_the_image_itself_gets_a_job_without_a_container(hosts, cloud):
    provider = cloud(vm())
    provider.boots_image = True
    rent(hosts, provider)
    hand_over(provider, image="lab.invalid/never-pulled", run="echo on the machine")
    [job] = provider.inventory(soon()).jobs
    assert (job.image, follow(provider, job)) == (None, "on the machine\n")


def test_docker_is_run_through_sudo_where_the_login_is_not_in_its_group(hosts, cloud):
    provider = cloud(vm())
    machine = rent(hosts, provider)
    # As sudo-rs, it passes no variable on.
    machine.install("sudo", 'shift; exec env -i "PATH=$PATH" "HOME=$HOME" ELEVATED=yes "$@"')
    machine.install("docker", '[ -n "$ELEVATED" ] && echo "$1 $TOKEN" >>~/calls')
    hand_over(provider, image=IMAGE, secrets={"TOKEN": Secret("x")})
    [job] = provider.inventory(soon()).jobs
    follow(provider, job)
    assert {"create x", "start "} <= set((machine.home() / "calls").read_text().splitlines())


def test_ending_a_job_leaves_its_machine(hosts, cloud):
    provider = cloud(vm())
    rent(hosts, provider)
    hand_over(provider, command=("sleep", "1000"))
    inventory = provider.inventory(soon())
    [job], [node] = inventory.jobs, inventory.nodes
    assert [card.jobs for card in node.cards] == [(job.id,), (job.id,)]
    assert "shell" in node.actions
    assert "log" in provider.teardown_notes(job)[-1]
    assert provider.terminate(job, soon()) == []
    assert provider.inventory(soon()).jobs == []
    assert provider.terminated == []


def test_load_is_read_where_the_key_opens_the_machine(hosts, cloud):
    mine, theirs = vm(), vm("vm-2", address="192.0.2.2")
    provider = cloud(mine, theirs)
    rent(hosts, provider).driver.set(1, {"utilization.gpu": "87 %"})
    hosts.start_vm("192.0.2.2")
    readings = provider.readings([mine, theirs], soon())
    assert [(reading.node, reading.load) for reading in readings] == [(mine.id, 0), (mine.id, 87)]


def test_a_broken_driver_is_told_of_on_a_machine_that_has_cards(hosts, cloud):
    provider, without_cards = cloud(vm()), cloud(vm(cards=()))
    rent(hosts, provider).driver.fail(18, "Failed to initialize NVML: Driver/library version mismatch")
    assert "Reboot" in wait_for(lambda: provider.inventory(soon()).nodes[0].reason)
    assert without_cards.inventory(soon()).nodes[0].reason is None


def test_a_listing_after_a_long_pause_waits_to_see_work_that_began_meanwhile(hosts, cloud, monkeypatch):
    provider = cloud(vm())
    machine = rent(hosts, provider)
    wait_for(lambda: not provider.inventory(soon()).jobs_unread_on)
    machine.driver.add_process(0, 1)
    monkeypatch.setattr(rented, "REPROBE_SECONDS", 0)
    monkeypatch.setattr(rented, "RECENT_SECONDS", 0)
    assert len(provider.inventory(soon()).jobs) == 1


@pytest.mark.parametrize(("user", "used"), [("first.last", "first.last"), ("a b", "ubuntu")])
def test_the_vendors_user_name_is_used_if_it_is_one(cloud, monkeypatch, user, used):
    provider, commands = cloud(vm()), []
    monkeypatch.setattr(provider, "login", lambda node: Login(ADDRESS, user))
    monkeypatch.setattr("subprocess.run", lambda argv, check: commands.append(argv) or Mock())
    provider.shell(vm(), None)
    assert f"User={used}" in commands[0]


def test_a_silent_machine_neither_fails_the_listing_nor_makes_it_partial(hosts, cloud, monkeypatch):
    monkeypatch.setattr(rented, "NEW_HOST_SECONDS", 0.1)
    provider = cloud(vm())
    provider.keys.public_key(soon())
    hosts.route(ADDRESS, hosts.hung_port())
    inventory = provider.inventory(soon())
    assert (len(inventory.nodes), inventory.jobs, inventory.partial) == (1, [], None)


def test_the_job_of_a_machine_that_falls_silent_is_unknown_not_gone(hosts, cloud):
    provider = cloud(vm())
    machine = rent(hosts, provider)
    hand_over(provider, command=("sleep", "1000"))
    provider.inventory(soon())
    machine.go_silent()
    wait_for(lambda: [job.status for job in provider.inventory(soon()).jobs] == ["unknown"])


def test_a_host_key_is_pinned_to_the_instance_and_not_to_its_address(hosts, cloud):
    provider = cloud(vm())
    machine = rent(hosts, provider)
    hand_over(provider)
    machine.change_host_key()
    with pytest.raises(ProviderError, match=r"host key of 192\.0\.2\.1 has changed.*delete /"):
        hand_over(provider)
    successor = vm("vm-2")
    assert len(list(cloud(successor).readings([successor], soon()))) == 2


@pytest.mark.parametrize(
    ("listed", "message"),
    [([], "vanished"), ([vm(status="down", raw_status="unhealthy")], "it is unhealthy")],
)
def test_a_machine_that_does_not_come_up_fails_the_hand_over(cloud, listed, message):
    with pytest.raises(ProviderError, match=message):
        hand_over(cloud(*listed), run="true")


def test_a_key_that_never_arrives_fails_the_hand_over(hosts, cloud, monkeypatch):
    monkeypatch.setattr(rented, "KEY_ARRIVAL_SECONDS", 0)
    hosts.start_vm(ADDRESS)
    with pytest.raises(ProviderError, match="refused the login"):
        hand_over(cloud(vm()), run="true")


def test_a_plan_warns_of_what_it_ignores_masks_secrets_and_writes_nothing(cloud, folders):
    task = Task(name="a", run="true", queue="q", ports=(80,), disk_gib=9, secrets={"K": Secret("hunter-22")})
    plan = cloud().plan(replace(task, gpus=2), OFFER, LAUNCH_ID)
    assert [warning.split()[0] for warning in plan.warnings] == ["queue", "disk_size", "ports"]
    assert plan.handle == {"type": "big"}
    assert "hunter-22" not in repr(plan.request)
    assert not folders.state.exists()
    for refused in ({"nodes": 2}, {"spot": True}, {"image": "--privileged"}, {"env": {"A;B": ""}}):
        with pytest.raises(Rejected):
            cloud().plan(replace(task, **refused), OFFER, LAUNCH_ID)


def test_the_users_own_key_is_preferred_unless_it_needs_a_prompt(home, tmp_path):
    (home / ".ssh").mkdir()
    new_key(home / ".ssh/id_ed25519", passphrase="locked up")
    keys = Keys(None, tmp_path)
    made = keys.public_key(soon())
    assert same_key(made, keys.public_key(soon()))
    assert not same_key(made, (home / ".ssh/id_ed25519.pub").read_text())
    new_key(home / ".ssh/id_ecdsa")
    assert same_key(keys.public_key(soon()), (home / ".ssh/id_ecdsa.pub").read_text())


def test_a_configured_key_that_cannot_be_used_is_refused_before_anything_is_rented(tmp_path):
    locked = new_key(tmp_path / "locked", passphrase="locked up")
    for path, message in ((locked, "ssh-add"), (tmp_path / "absent", "no file")):
        with pytest.raises(Rejected, match=message):
            Keys(path, tmp_path).public_key(soon())


def test_public_keys_are_compared_without_their_comments():
    assert same_key("ssh-ed25519 AAAA laptop\n", "ssh-ed25519  AAAA")
    assert not same_key("ssh-ed25519 AAAA", "ssh-ed25519 AAAB")
    assert not same_key(None, "")
