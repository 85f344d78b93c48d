"""`gpufleet launch` against the vendors' fakes."""

import math
import os
import pty
import signal
import subprocess
import threading

import pytest

from gpufleet.fleet.actions.launch import attempt
from gpufleet.secret import MASK
from tests.support.command import COMMAND, gpufleet
from tests.support.spending import (
    LAUNCH,
    change_key,
    configure,
    cut_off,
    finish,
    id_of,
    next_run,
    outcomes,
    said_of,
    start,
)


def test_a_job_is_launched_followed_and_torn_down(vendor, run):
    launched = run(*LAUNCH, "--", "echo", "hello there")
    (machine,) = vendor.created
    assert launched.out.strip() == id_of(vendor, machine)
    per_day = f"{machine.per_hour * 24:,.{2 if machine.per_hour < 40 else 0}f}"
    assert f"${machine.per_hour:.2f}/h, ${per_day}/day" in launched.err
    assert "hello there" in run("logs", "train", "--follow").out
    assert "train is gone." in run("down", "train", "--yes").err
    assert not vendor.machines
    assert outcomes(run) == [("launch", "ended"), ("teardown", "done")]


def test_a_dry_run_masks_secrets_and_neither_rents_nor_records(cloud, home, run, monkeypatch):
    configure(home, cloud)
    monkeypatch.setenv("TOKEN", "hunter2-hunter2")
    for form in ("json", "table"):
        ran = run(
            *LAUNCH, "--secret", "TOKEN", "--dry-run", "--format", form, "--", "echo", "hunter2-hunter2"
        )
        assert MASK in ran.out
        assert "hunter2" not in ran.out + ran.err
    assert cloud.changes() == []
    assert outcomes(run) == []


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (LAUNCH[:-1], 2, "Add --yes"),
        ((*LAUNCH, "--read-only"), 2, "--read-only"),
        ((*LAUNCH, "--max-price", "35"), 1, "$35.12/h is over the limit of $35.00/h"),
    ],
)
def test_nothing_is_rented_without_consent_or_over_the_cap(pods, run, arguments, code, message):
    assert message in run(*arguments, expect=code).err
    assert not pods.calls_of("launch")


@pytest.mark.parametrize(("answer", "rented"), [("\n", 0), ("y\n", 1)])
def test_on_a_terminal_only_yes_rents(pods, answer, rented):
    keyboard, terminal = pty.openpty()
    os.write(keyboard, answer.encode())
    done = subprocess.run([*COMMAND, *LAUNCH[:-1]], stdin=terminal, capture_output=True, text=True)
    os.close(keyboard)
    os.close(terminal)
    assert "Launch train? [y/N]" in done.stderr
    assert (done.returncode, len(pods.created)) == (1 - rented, rented)


def test_the_tier_under_the_cap_is_asked_for_and_its_billed_rate_is_shown(pods, run):
    run("launch", "--gpus", "RTX4090:1", "--max-price", "0.50", "--yes")
    assert pods.created[0].request["cloud"] == "COMMUNITY"
    assert [(node.cost_per_hour, node.cost_source) for node in next_run().nodes] == [(0.40, "billed")]


def test_a_rate_that_rose_over_the_cap_at_the_last_moment_is_told(pods, run):
    pods.fail("launch", hook=lambda call: pods.set_price(5))
    assert "is billed at $40.00/h" in run(*LAUNCH, "--max-price", "36").err


@pytest.mark.parametrize("fault", [503, "drop"])
def test_a_machine_whose_answer_was_lost_is_found_and_not_rented_again(vendor, run, fault):
    vendor.fail("launch", fault, after=True)
    assert run(*LAUNCH).out.strip() == id_of(vendor, vendor.created[0])
    assert "already rented" in run(*LAUNCH, expect=1).err
    assert len(vendor.calls_of("launch")) == 1


@pytest.mark.slow
def test_a_launch_that_times_out_is_found(pods, run, monkeypatch):
    monkeypatch.setattr(attempt, "SUBMIT_SECONDS", 2)
    pods.fail("launch", "hang", after=True)
    assert run(*LAUNCH).out.strip() == id_of(pods, pods.created[0])


def test_the_id_is_kept_though_every_listing_after_the_launch_is_turned_away(lambda_cloud, home, run, brisk):
    def turn_away(call):
        lambda_cloud.fail(None, 429, times=math.inf)

    configure(home, lambda_cloud)
    lambda_cloud.fail("launch", after=True, hook=turn_away)
    assert "It bills $36.72/h" in run(*LAUNCH, expect=1).err
    shown = run("--once", "--format", "json", expect=1).json
    assert [node["id"] for node in shown["nodes"]] == [id_of(lambda_cloud, lambda_cloud.created[0])]
    assert shown["totals"]["cost_per_hour"] == 36.72


def test_an_unknown_outcome_holds_the_name_until_the_launch_cannot_come_any_more(
    pods, run, clock, monkeypatch
):
    monkeypatch.setattr(attempt, "SEARCH_SECONDS", 0.2)
    pods.fail("launch", 500)
    assert "may exist and be billing ($35.12/h" in run(*LAUNCH, expect=5).err
    assert "unknown outcome" in said_of(next_run(), "unconfirmed")
    assert "An earlier launch of train" in run(*LAUNCH, expect=5).err
    assert len(pods.calls_of("launch")) == 1

    clock.skip(minutes=16)
    pods.fail("list_machines", 500, times=math.inf)
    assert said_of(next_run(clock), "unconfirmed")
    pods.heal()
    assert not said_of(next_run(clock), "unconfirmed")
    run(*LAUNCH)
    assert outcomes(run) == [("launch", "never created"), ("launch", "active")]


def test_after_kill_9_the_next_run_finds_the_machine_and_gives_it_its_lease(cloud, home, run, brisk):
    configure(home, cloud)
    cut_off(cloud, "launch", signal.SIGKILL, *LAUNCH, "--lease", "4h", after=True, expect=None)
    cloud.fail("list_machines", 500, times=math.inf)
    assert "gpufleet was cut off" in said_of(next_run(), "unconfirmed")
    cloud.heal()
    (node,) = next_run().nodes
    assert (node.name, node.key) == ("train", cloud.created[0].id)
    assert node.lease_expires_at
    run(*LAUNCH, expect=1)
    assert len(cloud.created) == 1


@pytest.mark.parametrize(
    ("number", "after"),
    [(signal.SIGINT, True), (signal.SIGHUP, True), (signal.SIGTERM, False), (signal.SIGKILL, False)],
)
def test_a_launch_cut_off_in_its_paid_call_is_shown_by_the_next_run(pods, number, after):
    cut_off(pods, "launch", number, *LAUNCH, after=after, expect=5)
    shown = next_run()
    assert [node.name for node in shown.nodes] == ["train"] * after
    assert bool(said_of(shown, "unconfirmed")) != after


def test_a_launch_cut_off_before_its_paid_call_leaves_nothing(pods, run):
    cut_off(pods, "offers", signal.SIGINT, *LAUNCH, after=False, expect=130)
    assert (pods.created, outcomes(run)) == ([], [])


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_machine_left_while_it_boots_is_a_problem_with_its_price(lambda_cloud, home, number):
    configure(home, lambda_cloud)
    ran = cut_off(lambda_cloud, "get_machine", number, *LAUNCH, "--", "true", after=False, expect=1)
    assert number == signal.SIGKILL or "It bills $36.72/h" in ran.err
    shown = next_run()
    assert "its job was never started" in said_of(shown, "stuck")
    assert shown.totals.cost_per_hour == shown.wasted_per_hour == 36.72


def test_two_copies_that_launch_one_name_at_once_rent_one_machine(pods):
    both_have_looked = threading.Barrier(2)
    pods.fail("list_machines", times=2, hook=lambda call: both_have_looked.wait(120))
    copies = [start(*LAUNCH) for _ in range(2)]
    assert sorted(finish(copy, None).code for copy in copies) == [0, 1]
    assert len(pods.created) == 1


def test_under_another_accounts_key_a_machine_is_warned_of_and_not_called_gone(pods, run, clock):
    run(*LAUNCH)
    change_key(pods)
    theirs, pods.machines = pods.machines, {}
    clock.skip(hours=1)
    assert "uses a key that does not show it" in said_of(next_run(clock), "unconfirmed")
    assert outcomes(run) == [("launch", "active")]

    pods.machines = theirs  # So it was only a new key to the same account.
    assert not said_of(next_run(clock), "unconfirmed")
    pods.machines = {}
    assert not said_of(next_run(clock), "unconfirmed")
    assert outcomes(run) == [("launch", "ended")]


def test_a_mistyped_gpu_is_named_as_the_cause_of_finding_nowhere(run):
    ran = run("--demo", "launch", "--gpus", "H1000:2", "--yes", "--", "true", expect=1)
    assert "Did you mean H100?" in ran.err


@pytest.mark.parametrize("cloud", ["runpod", "lambda_cloud"], indirect=True)
def test_a_rented_machine_counts_as_its_launchers_spend(vendor, run, monkeypatch):
    monkeypatch.setenv("LOGNAME", "test-user")
    run(*LAUNCH, "--", "true")
    assert "test-user" in run("--once", "--group-by", "owner").out


@pytest.mark.parametrize("cloud", ["lambda_cloud"], indirect=True)
def test_a_secret_that_is_also_the_name_of_a_region_or_provider_spoils_neither_request_nor_lease(vendor):
    region = gpufleet(*LAUNCH, "--dry-run", "--format", "json").json["candidates"][0]["region"]
    environment = os.environ | {"REGION": region, "CLOUD": "lambda"}
    ran = gpufleet(*LAUNCH, "--secret", "REGION", "--secret", "CLOUD", "--lease", "1h", env=environment)
    (machine,) = vendor.created
    assert (machine.region, ran.out.strip()) == (region, id_of(vendor, machine))
    assert next_run().nodes[0].lease_expires_at


@pytest.mark.parametrize(
    "flag", ["--max-price", "--lease", "--name", "--gpus", "--nodes", "--image", "--env", "--secret"]
)
def test_a_flag_left_empty_by_an_unset_variable_rents_nothing(pods, run, flag):
    assert f"argument {flag}: it is empty" in run(*LAUNCH, flag, "", expect=2).err
    assert not pods.calls


def test_what_a_policy_hook_prints_stays_out_of_the_data(pods, home, run, monkeypatch):
    monkeypatch.setattr("gpufleet.tasks.policy.load_hook", lambda name: lambda task: print("checking"))
    configure(home, pods, policy={"hooks": ["chatty"]})
    assert run(*LAUNCH, "--dry-run", "--format", "json").json["candidates"]
    assert run(*LAUNCH).out.strip() == id_of(pods, pods.created[0])


def test_renting_under_the_name_of_a_job_that_is_still_on_your_own_gpus_is_warned_of(run):
    launch = ("--demo", "launch", "--name", "twice", "--gpus", "H100:1", "--yes", "--provider")
    assert "also launched" not in run(*launch, "prod", "--", "train").err
    assert "twice was also launched on prod" in run(*launch, "podbay", "--dry-run", "--", "train").err
