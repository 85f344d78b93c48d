"""The likely ways for a launch on the real RunPod to fail."""

import math

import pytest

from gpufleet.errors import Rejected
from gpufleet.providers.runpod import logs
from tests.fakes.runpod import H100, MI300X
from tests.support.command import write_config
from tests.support.renting import only_node, plan, soon
from tests.support.spending import LAUNCH, next_run, said_of

GRANT = "GraphQL Read/Write grant"


@pytest.fixture
def with_files(tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/train.py").touch()
    (task := tmp_path / "task.yaml").write_text(f"workdir: {tmp_path}/code\nrun: ls")
    return (*LAUNCH, task)


@pytest.mark.parametrize(("grant", "missing"), [("write", 0), ("read", 1), (None, 2)])
def test_doctor_names_a_missing_grant_and_runs_nothing_in_a_pod(pods, run, grant, missing):
    pod, pods.graphql_grant = pods.add_machine("theirs"), grant
    assert run("doctor", expect=1 if missing else 0).out.count(GRANT) == missing
    assert not [call for call in pods.calls_of("execute") if pod.id in call.path]


@pytest.mark.parametrize(("grant", "need"), [("read", "files"), (None, "files"), (None, "--down")])
def test_a_launch_that_needs_the_grant_is_refused_before_it_rents(pods, run, with_files, grant, need):
    pods.graphql_grant = grant
    said = run(*(with_files if need == "files" else (*LAUNCH, "--down", "--", "true")), expect=1).err
    assert (GRANT in said, need in said, pods.created) == (True, True, [])


def test_one_that_can_do_without_it_is_warned_and_then_a_problem(pods, run):
    pods.graphql_grant = None
    assert GRANT in run(*LAUNCH, "--", "sleep", "600").err
    assert "--down never fires" in said_of(next_run(), "access")
    assert GRANT in said_of(next_run(), "access")
    assert GRANT in run("logs", "train", expect=1).err
    pods.graphql_grant = "write"
    assert not said_of(next_run(), "access")


@pytest.mark.slow
def test_where_it_cannot_be_known_beforehand_the_failed_upload_names_it(pods, run, with_files):
    pods.fail("launch", after=True, hook=lambda call: setattr(pods, "graphql_grant", "read"))
    assert GRANT in run(*with_files, expect=1).err
    assert GRANT in said_of(next_run(), "stuck")


def test_the_default_image_asks_for_its_cuda_version_in_stock_and_launch(pods, run):
    pods.cuda_version = "12.4"
    assert "sold out" in run(*LAUNCH, expect=1).err
    pods.cuda_version = "13.0"
    run(*LAUNCH)
    assert pods.created[0].request["gpu"]["minCudaVersion"] == "12.8"


@pytest.mark.parametrize("setting", [None, "12.4", 12.4])
def test_another_image_asks_for_what_the_setting_says(runpod, home, run, setting):
    chosen = {"default_image": "example/trainer:1", "min_cuda_version": setting}
    write_config(home, {"runpod": runpod.settings | chosen})
    run(*LAUNCH)
    sent = {call.query.get("minCudaVersion") for call in runpod.calls_of("offers")}
    assert sent == {runpod.created[0].request["gpu"].get("minCudaVersion")} == {setting and "12.4"}


def test_an_amd_card_gets_no_cuda_image_and_no_cuda_floor(runpod, home, run):
    runpod.add_amd()
    write_config(home, {"runpod": runpod.settings | {"min_cuda_version": "12.4"}})
    launch = ("launch", "--gpus", "MI300X:1", "--yes")
    for image in ((), ("--image", "nvidia/cuda:12.4.1-base-ubuntu22.04")):
        assert "Name a ROCm image" in run(*launch, *image, expect=1).err
    run(*launch, "--image", "rocm/pytorch:latest")
    assert [pod.request["gpu"] for pod in runpod.created] == [{"id": MI300X, "count": 1}]


def test_over_50_variables_are_refused_before_renting(provider):
    room = 50 - len(plan(provider, run="true").request["env"])
    variables = [{f"V{number}": "1" for number in range(count)} for count in (room, room + 1)]
    provider.submit(plan(provider, run="true", env=variables[0]), soon())
    with pytest.raises(Rejected, match=f"at most 50 variables: the task has {room + 1}"):
        plan(provider, run="true", env=variables[1])


@pytest.fixture
def bad_image(pods, monkeypatch):
    for name in ("RECHECK_SECONDS", "END_SECONDS", "CAUGHT_UP_SECONDS"):
        monkeypatch.setattr(logs, name, 0.5)
    pods.boots, pods.system_log = False, ["pulling the image", "error: manifest unknown"]
    return lambda call=None: setattr(pods.created[0], "status", "EXITED")


@pytest.mark.parametrize("command", [(), ("--", "true")])
@pytest.mark.slow
def test_following_ends_with_the_system_log_when_the_image_cannot_be_pulled(pods, run, bad_image, command):
    run(*LAUNCH, *command)
    pods.fail("get_machine", hook=bad_image)
    followed = run("logs", "train", "--follow", expect=1)
    assert followed.out.endswith("pulling the image\nerror: manifest unknown\n")
    assert "has stopped, and its container logged nothing" in followed.err
    if command:
        assert run("logs", "train").out == run("logs", "train", "--follow", expect=1).out == followed.out


@pytest.mark.slow
def test_following_ends_when_a_pod_that_ran_is_stopped(pods, run, bad_image):
    pods.boots = True
    run(*LAUNCH, "--", "sh", "-c", "echo step 1; sleep 600")
    pods.fail("get_machine", hook=bad_image)
    assert run("logs", "train", "--follow").out == "step 1\n"


def test_an_upload_to_such_a_pod_says_why_it_stopped(pods, run, bad_image, with_files):
    pods.fail("get_machine", hook=bad_image)
    assert "manifest unknown" in run(*with_files, expect=1).err


REFUSALS = [(400, "could not find any pods with required specifications"), (403, "no access to this pool")]


@pytest.mark.parametrize("wait", [(), ("--wait",)])
@pytest.mark.parametrize("refusal", REFUSALS)
def test_a_refusal_for_one_place_moves_on_to_the_next(pods, run, refusal, wait):
    pods.products[H100].regions = ("US-KS-2", "EU-RO-1")
    pods.fail("launch", pods.error(*refusal))
    run(*LAUNCH, *wait)
    assert [pod.region for pod in pods.created] == ["EU-RO-1"]


def test_waiting_outlasts_a_refusal_but_not_an_account_that_may_have_nothing(pods, run):
    pods.fail("launch", pods.error(*REFUSALS[1]), times=math.inf)
    assert "no access to this pool" in run(*LAUNCH, "--wait", expect=1).err
    pods.heal()
    pods.fail("launch", pods.error(*REFUSALS[0]), times=5)
    run(*LAUNCH, "--wait")


def test_a_key_that_may_not_launch_is_tried_once(pods, run):
    pods.fail("launch", pods.error(403, "the key lacks the scope pods:write"))
    run(*LAUNCH, "--wait", expect=1)
    assert len(pods.calls_of("launch")) == 1


def test_a_429_is_waited_out_and_rents_one_pod(pods, run):
    pods.fail("launch", 429, times=2)
    run(*LAUNCH)
    assert len(pods.created) == 1


def lose_runtime(runpod, pod, replies):
    pod.overrides["runtime"], left = None, iter(range(replies - 1, -1, -1))
    runpod.fail("get_machine", times=replies, after=True, hook=lambda _: next(left) or pod.overrides.clear())


def fault_after_reading(provider):
    loads = {reading.load for reading in provider.readings([only_node(provider)], soon())}
    return only_node(provider).fault, loads


@pytest.mark.parametrize("replies", [1, 2])
def test_a_runtime_that_is_missing_for_a_moment_is_no_fault_and_bars_no_shell(
    runpod, provider, ssh_arguments, replies
):
    pod = runpod.add_machine("box")
    fault_after_reading(provider)
    lose_runtime(runpod, pod, replies)
    assert fault_after_reading(provider) == (None, {90})
    lose_runtime(runpod, pod, replies)
    assert provider.shell(only_node(provider), None) == 7


def test_a_working_exec_overrules_a_runtime_that_stays_missing(pods, provider, run, ssh_arguments):
    run(*LAUNCH, "--", "sleep", "600")
    fault_after_reading(provider)
    (pod := pods.created[0]).overrides["runtime"] = None
    assert fault_after_reading(provider) == (None, set())
    assert provider.shell(only_node(provider), None) == 7
    pods.containers[pod.id].stop()
    assert fault_after_reading(provider) == ("billed, but its container is not running", {None})
