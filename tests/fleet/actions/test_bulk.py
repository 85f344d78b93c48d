"""Many machines at once, against the vendors' rate limits."""

import math
import os
import signal
import threading
from datetime import timedelta

import pytest

from gpufleet.fleet.actions import account_queue
from gpufleet.fleet.opening import Options, open_fleet
from gpufleet.threads import in_parallel
from tests.fakes.limits import Bucket, Windows
from tests.support.command import gpufleet, write_config
from tests.support.renting import soon
from tests.support.spending import (
    LAUNCH,
    configure,
    cut_off,
    finish,
    id_of,
    next_run,
    reap,
    said_of,
    start,
    states,
)
from tests.support.waiting import wait_for

pytestmark = pytest.mark.usefixtures("brisk")


def sweep(cloud, count):
    return [cloud.add_machine(f"m{number}", gpus=1).name for number in range(count)]


def limited(cloud, home):
    """Lambda's limit as it is. The others keep their shape, with a minute in a second."""
    settings = cloud.enforce_limits()
    if cloud.type == "runpod":
        cloud.limit = Windows(minute=(60, 1), hour=(3000, 60))
    elif cloud.type in ("fluidstack", "vast"):
        cloud.limit, settings = Bucket(120, burst=4), settings | {"requests_per_second": 100}
    write_config(home, {cloud.type: settings})


def operations(cloud):
    return [call.operation for call in cloud.calls if call.operation in ("terminate", "list_machines")]


def listings(cloud):
    """Not their further pages."""
    return [
        it
        for it in cloud.calls_of("list_machines")
        if not {"after_token", "NextToken"} & {*it.query, *getattr(it, "form", ())}
    ]


def asked(cloud):
    return [call.path.rpartition("/")[2] for call in cloud.calls_of("terminate")]


@pytest.mark.slow
def test_200_machines_all_go_with_every_request_before_any_confirmation(cloud, home, run):
    names = sweep(cloud, 200)
    limited(cloud, home)
    assert "Of 200: 200 gone." in run("down", *names, "--yes").err
    requests = 2 if cloud.type == "lambda" else 200
    first = operations(cloud).index("terminate")
    assert operations(cloud)[first : first + requests] == ["terminate"] * requests
    assert (cloud.machines, len(cloud.calls_of("terminate"))) == ({}, requests)
    assert len(listings(cloud)) <= 7
    assert not next_run().problems


@pytest.mark.slow
def test_runpods_header_is_heeded_so_that_no_request_meets_a_429(pods, home, run):
    names = sweep(pods, 130)
    limited(pods, home)
    run("down", *names, "--yes")
    assert not pods.throttled


def test_the_costliest_go_first_and_an_unknown_price_before_them(pods, run, monkeypatch):
    monkeypatch.setattr(account_queue, "HEAD_START_SECONDS", 2)  # On a loaded machine too.
    machines = {cost: pods.add_machine(f"m{cost}", cost=cost) for cost in (3, 40, None, 0.5, 12)}
    run("down", *(it.name for it in machines.values()), "--yes")
    assert asked(pods) == [machines[cost].id for cost in (None, 40, 12, 3, 0.5)]


@pytest.mark.slow
def test_the_time_limit_grows_with_the_work(pods, run, monkeypatch):
    monkeypatch.setattr(account_queue, "CONFIRM_SECONDS", 4)
    names, pods.limit = sweep(pods, 40), Windows(minute=(6, 1))
    run("down", *names, "--yes")
    first, *_, last = pods.calls_of("terminate")
    assert last.at - first.at > 4


@pytest.mark.slow
def test_one_machine_that_hangs_holds_up_no_other(pods, run, monkeypatch):
    monkeypatch.setattr(account_queue, "SLOW_CALL_SECONDS", 0.1)
    monkeypatch.setattr(account_queue, "CONFIRM_SECONDS", 4)
    pods.fail("terminate", "hang")
    assert "Of 20: 19 gone, 1 asked." in run("down", *sweep(pods, 20), "--yes", expect=5).err


@pytest.fixture
def stalled(pods, monkeypatch):
    """Thirty pods, of which the vendor takes ten and then only answers 429."""
    monkeypatch.setattr(account_queue, "CONFIRM_SECONDS", 3)
    pods.fail("terminate", times=10)
    pods.fail("terminate", 429, times=math.inf)
    return sweep(pods, 30)


@pytest.mark.slow
def test_the_summary_tells_gone_from_not_yet_asked_and_repeating_finishes_the_job(pods, stalled, run):
    said = run("down", *stalled, "--yes", expect=5).err
    assert "Of 30: 10 gone, 20 not yet asked.\nRepeat the command to finish the job, or let" in said
    assert "was not asked to tear down m29: RunPod is limiting the rate" in said
    assert said_of(next_run(), "unconfirmed").count("sends it again") == 20
    pods.heal()
    said = run("down", *stalled, "--yes").err
    assert (said.count("is already gone"), "Of 30: 30 gone." in said, pods.machines) == (10, True, {})
    assert "Of 30: 30 gone." in run("down", *stalled, "--yes").err
    assert "no node or job named 'typo'" in run("down", *stalled, "typo", "--yes", expect=1).err


def test_a_name_is_not_called_gone_while_its_provider_cannot_be_read(pods, run):
    run("down", *sweep(pods, 1), "--yes")
    pods.add_machine("m0")
    pods.fail("list_machines", 500, times=math.inf)
    assert "could not be read" in run("down", "m0", "--yes", expect=1).err


def test_nor_is_an_old_name_while_another_provider_cannot_be_or_a_launch_of_it_is_unsettled(
    pods, lambda_cloud, home, run, clock
):
    configure(home, pods, lambda_cloud)
    pods.add_machine("train")
    run("down", "train", "--yes")
    lambda_cloud.fail("list_machines", 500, times=math.inf)
    run("down", "train", "--yes")  # as a repeat
    clock.skip(hours=1)
    with open_fleet(Options(), clock) as fleet:
        fleet.collect(120)
        assert not fleet.known_to_be_gone("train")
    cut_off(pods, "launch", signal.SIGKILL, *LAUNCH, after=False, expect=None)
    run("down", "train", "--yes", expect=1)


def test_a_second_ctrl_c_leaves_nothing_unsent_for_reap(pods):
    def interrupt(step, fraction=None):
        raise KeyboardInterrupt

    sweep(pods, 30)
    pods.fail("terminate", "hang", times=math.inf)
    with open_fleet(Options()) as fleet:
        with pytest.raises(KeyboardInterrupt):
            fleet.actions.perform(
                "terminate",
                list(fleet.collect(120).nodes),
                interrupt,
                fleet.running,
                withdraw_if=lambda: True,
            )
        left = fleet.store.journal.ledger.teardowns
    assert (0 < len(left) <= account_queue.MOST_CALLS, {it.asked for it in left}) == (True, {True})


@pytest.mark.parametrize("since", ["stop", "a day"])
def test_an_unconfirmed_teardown_is_not_sent_again_after(pods, run, clock, since):
    cut_off(pods, "terminate", signal.SIGKILL, "down", *sweep(pods, 1), "--yes", after=False, expect=None)
    if since == "stop":
        run("stop", "m0", "--yes")
    clock.skip(hours=1 if since == "stop" else 25)
    assert (reap(clock), bool(said_of(next_run(clock), "unconfirmed"))) == ([], since == "a day")


@pytest.mark.slow
def test_a_repeated_command_waits_for_the_rate_limit_that_the_first_used_up(pods, run):
    sweep(pods, 2)
    pods.limit = Windows(minute=(7, 4))
    run("down", "m0", "--yes")
    run("down", "m0", "m1", "--yes", "--timeout", "1")
    assert not pods.machines


@pytest.mark.parametrize(("number", "left"), [(signal.SIGKILL, 0), (signal.SIGHUP, 0), (signal.SIGINT, 20)])
@pytest.mark.slow
def test_reap_finishes_a_teardown_that_was_cut_off_but_not_one_that_was_cancelled(pods, number, left):
    names, pods.limit = sweep(pods, 30), Windows(minute=(15, 60))
    process = start("down", *names, "--yes")
    wait_for(lambda: len(pods.machines) == 20)
    assert "m29" not in gpufleet("reap", "--dry-run").out  # It is at work.
    os.kill(process.pid, number)
    finish(process, None)
    pods.limit = None
    for path in os.scandir(os.environ["GPUFLEET_RUNTIME_DIR"]):  # as a minute later
        os.remove(path)  # noqa: PTH107
    assert gpufleet("reap").out.count("An earlier teardown") == 20 - left
    assert (len(pods.machines), said_of(next_run(), "unconfirmed")) == (left, "")


@pytest.mark.slow
def test_two_reaps_send_an_unconfirmed_teardown_again_once(pods, stalled, run):
    run("down", *stalled, "--yes", expect=5)
    pods.heal()
    pods.calls.clear()
    both_have_looked = threading.Barrier(2)
    pods.fail("list_machines", times=2, after=True, hook=lambda call: both_have_looked.wait(120))
    in_parallel(lambda _: reap(), range(2))
    assert (pods.machines, len(asked(pods))) == ({}, 20)


@pytest.mark.parametrize("duration", ["4h", "off"])
@pytest.mark.slow
def test_a_later_lease_calls_off_a_teardown_that_was_never_sent(pods, stalled, run, duration):
    run("down", *stalled, "--yes", expect=5)
    pods.heal()
    run("lease", "m29", duration, "--yes")
    run("reap")
    assert [machine.name for machine in pods.machines.values()] == ["m29"]
    assert not said_of(next_run(), "unconfirmed")


def test_a_lambda_batch_goes_ahead_without_a_machine_that_has_just_gone(lambda_cloud, home, run):
    configure(home, lambda_cloud)
    names = sweep(lambda_cloud, 30)
    lambda_cloud.fail("terminate", hook=lambda call: lambda_cloud.machines.popitem())
    run("down", *names, "--yes")
    assert [len(call.body["instance_ids"]) for call in lambda_cloud.calls_of("terminate")] == [30, 29]


def test_a_refused_batch_is_halved_until_only_the_machine_at_fault_is_left(lambda_cloud, home, run):
    configure(home, lambda_cloud)
    names = sweep(lambda_cloud, 16)
    lambda_cloud.machines[[*lambda_cloud.machines][5]].overrides = {"is_reserved": True}
    assert "Of 16: 15 gone, 1 refused." in run("down", *names, "--yes", expect=1).err
    assert [machine.name for machine in lambda_cloud.machines.values()] == ["m5"]


@pytest.mark.parametrize("name", ["runpod", "fluidstack"])
@pytest.mark.slow
def test_many_are_stopped_and_started_and_a_repeat_does_only_what_is_left(request, home, run, name):
    names = sweep(cloud := request.getfixturevalue(name), 70)
    limited(cloud, home)
    run("stop", *names[:30], "--yes")
    said = run("stop", *names, "--yes").err
    assert (said.count("is already stopped"), "Of 70: 70 done." in said) == (30, True)
    assert "Of 70: 70 done." in run("start", *names, "--yes").err
    assert {machine.status for machine in cloud.machines.values()} == {cloud.running}
    assert len(cloud.calls_of("offers")) == 1


def lease_all(clock, **length):
    with open_fleet(Options(), clock) as fleet:
        for node in fleet.collect(120).nodes:
            fleet.leases.set(node, int(timedelta(**length).total_seconds()), soon())


@pytest.mark.parametrize("enforcer", ["reap", "dashboard"])
@pytest.mark.slow
def test_100_leases_that_end_together_take_few_listings_and_few_threads(cloud, home, clock, enforcer):
    configure(home, cloud)
    sweep(cloud, 100)
    lease_all(clock, hours=1)
    limited(cloud, home)
    cloud.calls.clear()
    threads, notices = [], []

    def count_threads(call):
        threads.append(sum("process_request" not in it.name for it in threading.enumerate()))

    count_threads(None)
    cloud.fail("terminate", times=math.inf, hook=count_threads)
    clock.skip(hours=2)
    if enforcer == "reap":
        assert states(reap(clock)) == ["gone"] * 100
    else:
        with open_fleet(Options(), clock) as fleet:
            fleet.on_notice = notices.append
            fleet.start(lambda: None)
            wait_for(lambda: any("Of 100: 100 gone." in notice.message for notice in notices))
    assert (cloud.machines, len(notices) <= 1) == ({}, True)
    assert len(listings(cloud)) <= 14
    assert max(threads) - threads[0] < 40


def test_leases_and_a_down_share_one_queue(pods, clock, monkeypatch):
    monkeypatch.setattr(account_queue, "MOST_CALLS", 1)
    sweep(pods, 6)
    lease_all(clock, hours=1)
    costly, go_on = pods.add_machine("costly"), threading.Event()
    pods.fail("terminate", hook=lambda call: go_on.wait(120))
    clock.skip(hours=2)
    with open_fleet(Options(), clock) as fleet:
        fleet.start(lambda: None)
        wait_for(lambda: asked(pods))
        queue = fleet.actions.operations
        node = fleet.snapshot().find(id_of(pods, costly))
        queue.submit([queue.new(fleet.actions.spec_for("terminate", node), node, soon())])
        go_on.set()
        wait_for(lambda: not pods.machines)
    assert asked(pods)[1] == costly.id


@pytest.mark.slow
def test_many_logs_are_saved_with_one_more_listing(pods, run, clock, home):
    for number in range(12):
        run("launch", "--name", f"m{number}", "--gpus", "H100:1", "--down", "--yes", "--", "echo", number)
    wait_for(lambda: {job.status for job in next_run().jobs} == {"succeeded"})
    pods.calls.clear()
    assert states(reap(clock)) == ["gone"] * 12
    assert len(pods.calls_of("list_machines")) == 3
    saved = {path.read_text() for path in (home / ".local/state/gpufleet/logs").iterdir()}
    assert saved == {f"{number}\n" for number in range(12)}
