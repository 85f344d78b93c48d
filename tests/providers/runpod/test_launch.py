import hashlib
import math
import random
import shlex

import pytest

from gpufleet.deadline import Deadline
from gpufleet.errors import NoCapacity, ProviderError, Rejected, Uncertain
from gpufleet.model import RegistryLogin
from gpufleet.providers.runpod.provider import RunPod
from gpufleet.secret import Secret
from gpufleet.tasks.bundle import pack
from gpufleet.threads import begin
from tests.fakes.cloud import Product
from tests.fakes.server import Reply
from tests.support.renting import LAUNCH_ID, job_once, launch, log_of, only_node, plan, soon
from tests.support.waiting import wait_for

LOGIN = RegistryLogin(server="registry.example.com", username="team", password=Secret("registry-password"))


def container(runpod):
    (only,) = runpod.containers.values()
    return only


@pytest.fixture
def upload(provider, tmp_path):
    """A launch that needs 2 MB of files, with the call that brings them."""
    (tmp_path / "code").mkdir()
    (tmp_path / "code/weights").write_bytes(random.Random(1).randbytes(2_000_000))
    planned = plan(provider, workdir=tmp_path / "code", run="sha256sum weights")
    bundle = pack(planned.task, tmp_path, lambda *_: None, soon())
    launched = provider.submit(planned, soon())
    return lambda progress=lambda *_: None: provider.hand_over(planned, launched, bundle, progress, soon())


def test_the_request_names_the_tier_and_the_row_shows_the_billed_rate(runpod, provider):
    launch(provider, next(offer for offer in provider.offers(soon()) if offer.tier == "community"))
    assert runpod.created[0].request["cloud"] == "COMMUNITY"
    assert only_node(provider).cost_per_hour == 0.40


def test_an_unknown_card_is_offered_under_its_own_name_and_can_be_launched(runpod, provider):
    runpod.products["NVIDIA Z900"] = Product("Z900", 4.00, (1,), 96, ("US-KS-2",))
    (offer,) = [offer for offer in provider.offers(soon()) if offer.gpu_model == "NVIDIA Z900"]
    assert (offer.gpu_memory_gib, offer.price_per_hour) == (96, 4.00)
    launch(provider, offer)
    assert only_node(provider).gpu_model == "NVIDIA Z900"


def test_the_tasks_resources_reach_the_request(provider):
    (offer,) = provider.offers(soon(), 8)
    request = plan(provider, offer, cpus=30, memory_gib=100, disk_gib=100, ports=(8000,), run="serve").request
    assert request["gpu"] == {
        "id": offer.key,
        "count": 8,
        "minVcpuCountPerGpu": 4,
        "minRamPerGpu": 14,
        "minCudaVersion": "12.8",
    }
    assert (request["disk"], request["ports"], request["dataCenterIds"]) == (108, ["8000/tcp"], ["US-KS-2"])


def test_a_task_with_no_command_keeps_the_images_own_and_opens_ssh(runpod, folders):
    request = plan(runpod.provider(folders, default_image="example/dev:2")).request
    assert (request["image"], request["ports"], request["startSsh"]) == ("example/dev:2", ["22/tcp"], True)
    assert "entrypoint" not in request


def test_files_and_labels_that_cannot_be_used_are_warned_about(provider, tmp_path):
    labels, files = plan(provider, workdir=tmp_path, labels={"team": "vision"}).warnings
    assert labels.startswith("labels")
    assert files.startswith("workdir")


def test_a_lease_is_left_to_the_fleet(provider):
    planned = plan(provider, lease_seconds=60)
    assert not planned.enforces_own_lease
    assert "stopAt" not in planned.request


def test_a_request_that_runpod_would_find_too_large_is_refused_beforehand(provider):
    with pytest.raises(Rejected, match="100 KiB"):
        plan(provider, env={"BIG": "x" * 110_000})


def test_a_pod_renamed_in_the_console_keeps_its_launch_id(runpod, provider):
    launch(provider)
    runpod.created[0].name = "renamed"
    assert only_node(provider).launch_id == LAUNCH_ID


def test_arguments_and_secrets_arrive_exactly_and_the_plan_masks_them(provider):
    script = 'printf "%s|" "$@" "$TOKEN" "$SKYPILOT_NUM_NODES"'
    planned = plan(
        provider, command=("sh", "-c", script, "-", "a b", "$(id)"), secrets={"TOKEN": Secret("hush-hush")}
    )
    assert "hush-hush" not in repr(planned)
    provider.submit(planned, soon())
    assert log_of(provider, job_once(provider, "succeeded")) == "a b|$(id)|hush-hush|1|\n"


@pytest.mark.parametrize(
    ("task", "status", "code"),
    [
        ({"run": "true"}, "succeeded", 0),
        ({"run": "exit 3"}, "failed", 3),
        ({"command": ("no-such",)}, "failed", 127),
    ],
)
def test_any_dashboard_sees_the_exit_code_while_the_pod_bills_on(
    runpod, provider, folders, task, status, code
):
    launch(provider, **task)
    another = runpod.provider(folders.below("elsewhere"))
    job = job_once(another, "succeeded", "failed")
    assert (job.status, job.exit_code, job.gpus_held, job.launch_id) == (status, code, 0, LAUNCH_ID)
    assert (only_node(another).status, only_node(another).cost_per_hour) == ("ready", 4.39)


@pytest.mark.parametrize("refusal", [403, 503])
def test_the_exit_code_is_read_from_the_log_where_commands_cannot_be_run(runpod, provider, refusal):
    runpod.fail("execute", refusal, times=math.inf)
    launch(provider, run="printf 'no newline'; exit 4")
    assert job_once(provider, "failed").exit_code == 4


def test_a_command_runs_once_through_restarts_and_stops(runpod, provider, folders, tmp_path):
    launch(provider, run=f"echo once >> {shlex.quote(str(tmp_path))}/runs; exit 5")
    job_once(provider, "failed")
    assert container(runpod).starts == 1
    container(runpod).crash()
    wait_for(lambda: len(container(runpod).log) == 2, "the second start")
    provider.stop(only_node(provider), soon())
    provider.start(only_node(provider), soon())
    wait_for(lambda: len(container(runpod).log) == 3, "the third start")
    assert job_once(runpod.provider(folders), "failed").exit_code == 5
    assert (tmp_path / "runs").read_text() == "once\n"


def test_a_command_cut_short_by_a_restart_has_failed_and_is_not_run_again(runpod, provider):
    launch(provider, run="echo started; sleep 600")
    job_once(provider, "running")
    wait_for(lambda: container(runpod).log)
    container(runpod).crash()
    job = job_once(provider, "failed")
    assert job.exit_code == 137
    assert log_of(provider, job).splitlines() == [
        "started",
        "gpufleet: the container restarted, and the command is not run again",
    ]


@pytest.mark.slow
def test_a_workdir_arrives_whole_through_a_slow_start_and_faults(runpod, provider, upload, tmp_path):
    assert job_once(provider, "starting").reason == "waiting for its container or its files"
    runpod.fail("execute", 409, times=12)
    for fault, after in [(None, False), (504, True), (503, False), (None, False), ("drop", True)] * 2:
        runpod.fail("execute", fault, after=after)
    fractions = []
    upload(lambda step, fraction=None: fractions.append(fraction))
    digest = hashlib.sha256((tmp_path / "code/weights").read_bytes()).hexdigest()
    assert log_of(provider, job_once(provider, "succeeded", "failed")) == f"{digest}  weights\n"
    assert (len(fractions), fractions[-1]) == (5, 1)


@pytest.mark.slow
def test_a_long_upload_leaves_room_for_the_listings_that_leases_depend_on(
    runpod, folders, tmp_path, monkeypatch
):
    monkeypatch.setattr("gpufleet.providers.runpod.upload.PART_BYTES", 1)
    monkeypatch.setattr(RunPod, "vendor", RunPod.vendor._replace(burst=1))
    provider, uploading = runpod.provider(folders, requests_per_second=10), Deadline()
    planned = plan(provider, workdir=tmp_path, run="true")
    launched = provider.submit(planned, soon())
    runpod.fail("execute", Reply(200, {"exitCode": 0, "stdout": "waiting"}), times=math.inf)
    (tmp_path / "bundle").write_bytes(bytes(10_000))
    sending = begin(
        lambda: provider.hand_over(planned, launched, tmp_path / "bundle", lambda *_: None, uploading)
    )
    try:
        wait_for(lambda: len(runpod.calls_of("execute")) > 1)
        assert provider.inventory(Deadline(20)).nodes
        assert not sending.done()
    finally:
        uploading.cancel()


def test_an_upload_that_cannot_work_says_so(runpod, upload):
    runpod.fail("execute", 503, times=math.inf)
    with pytest.raises(ProviderError, match=r"did not reach the pod.*Tear the pod down"):
        upload()


@pytest.mark.slow
def test_an_upload_does_not_wait_for_a_pod_that_has_failed(runpod, upload):
    runpod.created[0].status = "ERROR"
    with pytest.raises(ProviderError, match="did not reach the pod"):
        upload()


def test_a_registry_login_lasts_as_long_as_its_pod(runpod, provider):
    runpod.registries["theirs"] = {"name": "team-login"}
    planned = plan(provider, image="registry.example.com/private:1", registry=LOGIN)
    assert "registry-password" not in repr(planned)
    provider.submit(planned, soon())
    assert runpod.registries[runpod.created[0].request["registry"]]["password"] == "registry-password"
    assert provider.terminate(only_node(provider), soon()) == []
    assert list(runpod.registries) == ["theirs"]


def test_a_launch_that_fails_takes_its_registry_login_back(runpod, provider):
    planned = plan(provider, registry=LOGIN)
    runpod.fail("add_registry", "drop", after=True)
    with pytest.raises(Rejected):
        provider.submit(planned, soon())
    assert not runpod.registries
    runpod.set_stock(False)
    with pytest.raises(NoCapacity):
        provider.submit(planned, soon())
    assert not runpod.registries


def test_a_login_that_stays_behind_is_named_by_the_launch_and_by_doctor(runpod, provider):
    runpod.fail("launch", 503)
    with pytest.raises(Uncertain, match=f"gpufleet-{LAUNCH_ID} may be left"):
        launch(provider, registry=LOGIN)
    assert f"No pod uses gpufleet-{LAUNCH_ID}" in [check.finding for check in provider.checks(soon())]


def test_a_login_that_cannot_be_removed_does_not_fail_the_teardown(runpod, provider):
    launch(provider, registry=LOGIN)
    runpod.fail("remove_registry", 400)
    (note,) = provider.terminate(only_node(provider), soon())
    assert "delete it" in note
    assert not runpod.machines
