import json
from datetime import UTC, datetime, timedelta

import pytest

from gpufleet.catalogs.gpus import canonical_name
from gpufleet.deadline import Deadline
from gpufleet.errors import NoCapacity, ProviderError, Rejected
from gpufleet.fleet.opening import Options, open_fleet
from gpufleet.model import OWNED_TIER, Offer, Task
from gpufleet.providers.demo import DemoSettings
from gpufleet.providers.demo.provider import DemoProvider
from gpufleet.providers.demo.sites import RESTOCK_SECONDS
from gpufleet.providers.demo.world import RESET_AFTER_SECONDS
from gpufleet.sdk import protocols
from gpufleet.sdk.protocols import LogOptions
from gpufleet.secret import Secret
from gpufleet.storage import write_private_file
from gpufleet.threads import in_parallel

FOREVER = Deadline()


class Clock:
    now = 1_780_000_000.0

    def __call__(self):
        return self.now

    def moment(self):
        return datetime.fromtimestamp(self.now, UTC)


@pytest.fixture
def still_demo():
    """Here its jobs do come and go, by the test's own clock."""


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(DemoProvider, "clock", clock := Clock())
    return clock


@pytest.fixture
def site(folders, clock):
    """Each call is another copy of gpufleet, on the same state."""
    return lambda name: DemoProvider(name, DemoSettings(site=name), folders.below(name))


@pytest.fixture
def opening(clock):
    with open_fleet(Options(demo=True), clock.moment) as fleet:
        return fleet.collect(60, offers=True, load=True)


def job(provider, name):
    return next((job for job in provider.inventory(FOREVER).jobs if job.name == name), None)


def node(provider, name):
    return next((node for node in provider.inventory(FOREVER).nodes if node.name == name), None)


def launch(provider, offer=None, launch_id="0123456789ab", **fields):
    task = Task(**{"name": "mine", "gpus": 1, **fields})
    own = Offer(provider=provider.name, key="", gpu_model=task.gpu_model, gpus=task.gpus, tier=OWNED_TIER)
    return provider.submit(provider.plan(task, offer or own, launch_id), FOREVER)


def log_of(provider, name, **options):
    found = job(provider, name)
    return b"".join(provider.logs(found, found.replicas[0], LogOptions(**options), FOREVER)).decode()


def in_stock(provider):
    return next(offer for offer in provider.offers(FOREVER) if offer.available)


def test_the_fleet_finds_the_problems_from_the_records_alone(opening):
    problems = {problem.name: problem for problem in opening.problems}
    assert {name: problem.kind for name, problem in problems.items()} == {
        "scratch-7": "idle",
        "sft-70b": "pending",
        "ocean-model": "pending",
        "thesis-rerun": "pending",
        "distill-8b": "lease",
        "h100-11": "unhealthy",
        "h100-12": "unhealthy",
        "tokenize": "finished",
        "depth-net": "stuck",
        "old-render": "stopped",
    }
    assert "9h" in problems["scratch-7"].summary
    assert "19 are free, at most 5 together" in problems["sft-70b"].message
    assert problems["sft-70b"].offer.gpus == 8
    assert opening.totals.gpus == 212


@pytest.mark.slow
def test_the_slurm_cluster_has_partitions_and_holds(run):
    def job(name):
        return run("--demo", "describe", name, "--format", "json").json

    assert (job("galaxy-survey")["kind"], job("thesis-rerun")["status"]) == ("Array", "queued")
    run("--demo", "release", "thesis-rerun", "--yes")
    assert job("thesis-rerun")["replicas"][0]["node"].startswith("hpc/node/gn")
    launch = ("--demo", "--provider", "hpc", "launch", "--name", "next", "--yes", "--queue")
    assert "no partition debug" in run(*launch, "debug", "--", "true", expect=None).err
    run(*launch, "grace", "--gpus", "GH200", "--", "true")
    assert job("next")["reason"].endswith("number 2 in the queue of grace")
    run("--demo", "hold", "next", "--yes")
    assert job("next")["reason"] == "its owner holds it"


@pytest.mark.parametrize("hours", [0.5, 3, 30])
@pytest.mark.slow
def test_a_later_visit_opens_on_the_same_fleet(opening, clock, hours):
    clock.now += hours * 3600
    with open_fleet(Options(demo=True), clock.moment) as fleet:
        later = fleet.collect(60, offers=True, load=True)
    assert {it.name: it.summary[:7] for it in later.problems} == {
        it.name: it.summary[:7] for it in opening.problems
    }


def test_cards_replicas_and_room_agree_and_models_are_the_catalogs(opening):
    for one in opening.jobs:
        if one.name not in ("notebooks", "ci-tests"):  # They hold MIG slices.
            assert len(opening.cards_of(one)) == one.gpus_held
    assert all(len(card.jobs) <= 1 for one in opening.nodes for card in one.cards)
    assert all(one.room.cpus > 0 for one in opening.nodes)
    assert all(canonical_name(it.gpu_model) == it.gpu_model for it in (*opening.nodes, *opening.offers))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("prod", {"EnforcesLeases"}),
        ("cirrus", {"Sells"}),
        ("podbay", {"Sells", "StopsAndStarts"}),
        ("lab", set()),
    ],
)
def test_a_site_can_do_only_what_its_kind_could(site, name, expected):
    optional = ("EnforcesLeases", "Sells", "StopsAndStarts")
    assert {it for it in optional if isinstance(site(name), getattr(protocols, it))} == expected


def test_the_same_clock_gives_the_same_fleet_and_a_later_one_another(site, clock):
    def look():
        provider = site("research")
        inventory = provider.inventory(FOREVER)
        return inventory, provider.readings(inventory.nodes, FOREVER)

    (inventory, readings), again = look(), look()
    assert (inventory, readings) == again
    clock.now += 300
    later, later_readings = look()
    assert {it.name for it in later.jobs} != {it.name for it in inventory.jobs}
    assert [it.load for it in later_readings] != [it.load for it in readings]


def test_past_readings_come_with_the_first_call_only(site):
    provider = site("lab")
    nodes = provider.inventory(FOREVER).nodes
    assert any(reading.at for reading in provider.readings(nodes, FOREVER))
    assert [reading.at for reading in provider.readings(nodes, FOREVER)] == [None] * 8


def test_a_short_command_runs_and_finishes_across_copies(site, clock):
    launch(site("prod"), gpus=2, gpu_model="H100", command=("echo", "hello"))
    assert job(site("prod"), "mine").status == "starting"
    clock.now += 5
    finished = job(site("prod"), "mine")
    assert (finished.status, finished.gpus_held, finished.launch_id) == ("succeeded", 0, "0123456789ab")
    assert log_of(site("prod"), "mine", follow=True).endswith("\nhello\n")
    assert log_of(site("prod"), "mine", tail=1) == "hello\n"


def test_ending_a_job_lets_the_queued_one_start(site, clock):
    prod = site("prod")
    with pytest.raises(ProviderError, match="has not started"):
        log_of(prod, "sft-70b")
    prod.terminate(job(prod, "eval-suite"), FOREVER)
    clock.now += 5
    assert job(prod, "eval-suite") is None
    assert job(prod, "sft-70b").nodes == ("prod/node/h100-05",)


def test_a_waiting_job_has_a_queue_and_starts_when_it_was_estimated_to(site, clock):
    prod = site("prod")
    launch(prod, gpus=8, gpu_model="H100", queue="urgent")
    first, second = job(prod, "sft-70b"), job(prod, "mine")
    assert (first.queue, second.queue) == ("default", "urgent")
    assert second.starts_at is None  # The job ahead of it takes the only node that frees up.
    clock.now = job(prod, "distill-8b").lease_expires_at.timestamp()
    started = job(prod, "sft-70b")
    assert (started.started_at, started.starts_at) == (first.starts_at, None)


def test_a_world_that_the_first_release_stored_is_read_whole(site, clock, folders):
    seat = {"machine": "m", "cards": [0]}
    run = {"key": "r", "name": "r", "owner": "you", "activity": "train", "gpus": 1, "created_at": 1}
    world = {
        "version": 1,
        "changed_at": clock.now,
        "machines": [{"key": "m", "name": "m", "model": "L4", "gpus": 2, "created_at": 1}],
        "runs": [{**run, "seats": [seat], "started_at": 2}],
        "routines": [{"name": "s", "owner": "o", "seat": {**seat, "cards": [1]}, "period": 9, "duration": 9}],
    }
    write_private_file(folders.below("lab").state / "world.json", json.dumps(world).encode())
    assert [job.gpus_held for job in site("lab").inventory(FOREVER).jobs] == [1, 1]


def test_a_clusters_lease_ends_its_job_unless_it_was_moved(site, clock):
    prod = site("prod")
    prod.set_lease(job(prod, "video-vae"), clock.moment() + timedelta(seconds=30), FOREVER)
    prod.set_lease(job(prod, "distill-8b"), None, FOREVER)
    clock.now += 3600
    assert (job(prod, "video-vae").status, job(prod, "distill-8b").status) == ("failed", "running")


def test_a_rented_machine_boots_bills_and_goes_with_its_job(site, clock):
    cloud = site("cirrus")
    offer = in_stock(cloud)
    assert launch(cloud, offer, run="python train.py").kind == "node"
    assert node(cloud, "mine").status == "starting"
    clock.now += 10
    machine = node(cloud, "mine")
    assert (machine.status, machine.cost_per_hour) == ("ready", offer.price_per_hour)
    assert "loss" in log_of(cloud, "mine")
    cloud.terminate(machine, FOREVER)
    clock.now += 5
    assert (node(cloud, "mine"), job(cloud, "mine")) == (None, None)
    assert cloud.terminate(machine, FOREVER) == []


def test_stopping_leaves_only_the_disk_to_pay_for(site, clock):
    cloud = site("podbay")
    cloud.stop(node(cloud, "lora-tuner"), FOREVER)
    clock.now += 5
    stopped = node(cloud, "lora-tuner")
    assert (stopped.status, stopped.cost_per_hour, cloud.start_price(stopped, FOREVER)) == (
        "stopped",
        0.04,
        7.5,
    )
    cloud.start(stopped, FOREVER)
    clock.now += 5
    assert node(cloud, "lora-tuner").status == "ready"


@pytest.mark.parametrize("fields", [{"spot": True}, {"nodes": 2}])
def test_a_cloud_refuses_spot_and_several_nodes(site, fields):
    with pytest.raises(Rejected):
        launch(site("cirrus"), in_stock(site("cirrus")), **fields)


def test_a_sold_out_offer_creates_nothing_until_it_comes_back(site, clock):
    cloud = site("cirrus")
    clock.now -= clock.now % (2 * RESTOCK_SECONDS)
    (offer,) = (offer for offer in cloud.offers(FOREVER) if not offer.available)
    with pytest.raises(NoCapacity):
        launch(cloud, offer)
    assert node(cloud, "mine") is None
    clock.now += RESTOCK_SECONDS
    assert launch(cloud, offer).name == "mine"


def test_the_lab_has_no_queue(site):
    with pytest.raises(NoCapacity):
        launch(site("lab"), gpus=4)


def test_copies_that_launch_at_once_lose_nothing_and_share_no_card(site):
    in_parallel(lambda n: launch(site("prod"), None, f"{n:012}", name=f"j{n}", gpu_model="H100"), range(12))
    inventory = site("prod").inventory(FOREVER)
    assert sum(it.launch_id is not None for it in inventory.jobs) == 12
    assert sum(it.counts.free for it in inventory.nodes if it.gpu_model == "H100-SXM") == 19 - 12


def test_the_demo_starts_over_after_some_hours(site, clock):
    site("cirrus").terminate(node(site("cirrus"), "scratch-7"), FOREVER)
    clock.now += RESET_AFTER_SECONDS - 1
    assert node(site("cirrus"), "scratch-7") is None
    clock.now += 1
    assert node(site("cirrus"), "scratch-7").status == "ready"


def test_damaged_state_is_set_aside_and_no_secret_is_stored(site, folders):
    launch(site("prod"))
    state = folders.below("prod").state
    (state / "world.json").write_text("{ nonsense")
    assert job(site("prod"), "mine") is None
    launch(site("prod"), secrets={"KEY": Secret("demo-secret-1")}, command=("echo", "demo-secret-1"))
    assert [path.read_text() for path in state.glob("*.damaged-*")] == ["{ nonsense"]
    assert "demo-secret-1" not in (state / "world.json").read_text()


def test_bytes_that_are_not_text_break_neither_a_launch_nor_the_stored_world(site, folders):
    launch(site("prod"), command=("echo", "caf\udce9"))
    stored = folders.below("prod").state / "world.json"
    stored.write_bytes(stored.read_bytes().replace(b"mine", b"\xff"))
    assert job(site("prod"), "mine") is None
    assert launch(site("prod")).name == "mine"


def test_only_a_job_that_restarted_has_a_previous_log_and_events_say_so(site):
    research = site("research")
    assert "OutOfMemoryError" in log_of(research, "depth-net", previous=True)
    assert research.describe(job(research, "depth-net"), FOREVER).events[-1].reason == "BackOff"
    with pytest.raises(ProviderError, match="no previous log"):
        log_of(research, "moe-kernels", previous=True)


def test_the_shell_imitates_commands_and_runs_none(site, monkeypatch, capsys):
    typed = iter(["hostname", "ls", "exit"])
    monkeypatch.setattr("builtins.input", lambda prompt: next(typed))
    assert site("lab").shell(node(site("lab"), "bench-2"), None) == 0
    assert capsys.readouterr().out.endswith("bench-2\nls: not part of the demo\n")
