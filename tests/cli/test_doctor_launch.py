"""`doctor --launch`."""

import math
import re
import signal

import pytest

from gpufleet.fleet.actions import account_queue
from tests.support.spending import cut_off, next_run, reap, states

TRIAL = ("doctor", "--launch", "runpod", "--yes")


def steps(ran):
    return re.findall(r"(?m)^  (ok|FAIL|warn) +([\w ]+):", ran.out)


def all_but(*failed):
    return [("FAIL" if it in failed else "ok", it) for it in ("Rent", "Upload", "Log", "Exec", "Teardown")]


def test_the_cheapest_machine_is_priced_tried_and_torn_down(vendor, run):
    ran = run("doctor", "--launch", vendor.type, "--yes")
    (machine,) = vendor.created
    cheapest = {"runpod": 0.4, "lambda": 0.2, "fluidstack": 1.5, "vast": 0.3625, "aws": 1.861}[vendor.type]
    assert (steps(ran), machine.per_hour, vendor.machines) == (all_but(), pytest.approx(cheapest), {})
    assert f"${cheapest:.2f}/h" in ran.err


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (TRIAL[:-1], 2, "Add --yes"),
        ((*TRIAL, "--read-only"), 2, "--read-only"),
        ((*TRIAL, "--max-price", "0.1"), 1, "over the limit of $0.10/h"),
        ((*TRIAL, "--max-price", "cheap"), 2, "--max-price"),
        (("doctor", "--launch", "runpd", "--yes"), 2, "Providers: runpod"),
        (("doctor", "--yes"), 2, "go with `doctor --launch"),
    ],
)
def test_nothing_is_rented_without_consent_or_over_the_cap(pods, run, arguments, code, message):
    assert message in run(*arguments, expect=code).err
    assert not pods.created


def test_a_provider_that_rents_nothing_says_so(run):
    assert "rents no machines" in run("--demo", "doctor", "--launch", "prod", "--yes", expect=2).err


def test_a_refused_launch_fails_the_first_step(pods, run):
    pods.fail("launch", 402)
    ran = run(*TRIAL, expect=1)
    assert (steps(ran), "Add credit" in ran.out) == ([("FAIL", "Rent")], True)


def test_a_log_that_cannot_be_read_is_named_and_the_rest_is_still_tried(pods, run):
    pods.fail("launch", after=True, hook=lambda call: pods.fail("logs", 403, times=math.inf))
    assert (steps(run(*TRIAL, expect=1)), pods.machines) == (all_but("Log"), {})


@pytest.mark.slow
def test_a_host_without_exec_fails_upload_and_exec(pods, run):
    pods.fail("launch", after=True, hook=lambda call: pods.fail("execute", 422, times=math.inf))
    found = steps(run(*TRIAL, expect=1))
    assert ([step for mark, step in found if mark == "FAIL"], pods.machines) == (
        ["Start and upload", "Exec"],
        {},
    )


@pytest.mark.slow
def test_a_teardown_that_is_not_confirmed_exits_5(pods, run, monkeypatch):
    monkeypatch.setattr(account_queue, "CONFIRM_SECONDS", 0.5)
    pods.fail("terminate", 500, times=math.inf)
    assert steps(run(*TRIAL, expect=5)) == all_but("Teardown")


@pytest.mark.slow
def test_ctrl_c_still_tears_the_machine_down(pods):
    pods.boots = False
    ran = cut_off(pods, "get_machine", signal.SIGINT, *TRIAL, after=False, expect=130)
    assert (steps(ran)[-1], pods.machines) == (("ok", "Teardown"), {})


@pytest.mark.slow
def test_a_trial_that_was_killed_has_a_lease(pods, clock):
    pods.boots = False
    cut_off(pods, "get_machine", signal.SIGKILL, *TRIAL, after=False, expect=None)
    assert next_run().nodes[0].lease_expires_at
    clock.skip(minutes=31)
    assert states(reap(clock)) == ["gone"]
