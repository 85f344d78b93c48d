import math

import pytest

from gpufleet.errors import ProviderError, Uncertain
from gpufleet.providers.vast import VastSettings, market, plugin
from gpufleet.providers.vast.provider import Vast
from gpufleet.sdk import Search
from tests.fakes.server import Reply
from tests.fakes.vast import H100, RTX_4090, STORAGE_COST
from tests.support.command import write_config
from tests.support.renting import launch, only_node, soon
from tests.support.spending import LAUNCH, configure, next_run, outcomes, said_of

PER_GB = STORAGE_COST / 720


@pytest.fixture
def provider(vast, folders):
    return vast.provider(folders)


@pytest.fixture
def account(vast, home, brisk, monkeypatch):
    monkeypatch.setattr("gpufleet.providers.vast.provider.PAUSE_SECONDS", 0.02)
    configure(home, vast)
    return vast


@pytest.fixture
def host(account, hosts):
    account.run_on(host := hosts.start_vm("192.0.2.7", gpus=8))
    return host


@pytest.mark.parametrize("place", [".config/vastai/vast_api_key", ".vast_api_key", "xdg/vastai/vast_api_key"])
def test_the_clis_key_and_address_are_found(vast, home, folders, monkeypatch, place):
    assert plugin.discover(Search()) == {}
    if place.startswith("xdg"):
        monkeypatch.setenv("XDG_CONFIG_HOME", str(home / "xdg"))
    (home / place).parent.mkdir(parents=True, exist_ok=True)
    (home / place).write_text(vast.api_key)
    monkeypatch.setenv("VAST_URL", vast.base_url)
    assert plugin.discover(Search()) == {"vast": VastSettings()}
    vast.add_machine("theirs")
    provider = Vast("vast", VastSettings(), folders)
    assert provider.api.base_url == vast.base_url
    assert only_node(provider).name == "theirs"
    provider.close()


@pytest.mark.parametrize(
    ("actual", "intended", "status", "bills_for_gpus"),
    [
        (None, "running", "starting", True),
        ("running", "stopped", "stopping", True),
        ("exited", "stopped", "stopped", False),
        ("stopped", "running", "starting", False),
        ("exited", "running", "down", False),
        ("frozen", "running", "down", True),
        ("offline", "running", "down", True),
    ],
)
def test_each_status_has_its_cost(vast, provider, actual, intended, status, bills_for_gpus):
    machine = vast.add_machine(None, actual_status=actual, intended_status=intended)
    node = only_node(provider)
    cost = machine.per_hour if bills_for_gpus else 40 * PER_GB
    assert (node.name, node.status, node.cost_per_hour, node.load) == (
        machine.id,
        status,
        pytest.approx(cost),
        None,
    )


def test_a_spot_container_that_crashed_is_not_called_outbid(vast, provider):
    vast.add_machine(
        "a",
        actual_status="exited",
        intended_status="running",
        is_bid=True,
        min_bid=0.01,
        status_msg="OCI error",
    )
    node = only_node(provider)
    assert (node.status, node.reason, node.interruption) == ("down", "OCI error", None)


def test_a_label_that_had_to_wait_is_read_again_before_it_is_written(account, provider):
    machine = account.add_machine("a gf-lease(old)")
    node = only_node(provider)
    account.fail("change", 429, hook=lambda call: setattr(machine, "name", "a gf-lease(extended)"))
    provider.note_working_timer(node, soon())
    assert machine.name == f"a gf-timer({machine.id}) gf-lease(extended)"


def test_a_launch_that_may_fall_back_to_it_says_who_would_get_the_secrets(
    vast, runpod, home, run, monkeypatch
):
    monkeypatch.setenv("HF_TOKEN", "hf_0123456789")
    runpod.set_price(0.5)
    write_config(home, {"runpod": runpod.settings, "vast": vast.settings})
    launch = [*LAUNCH, "--secret", "HF_TOKEN"]
    said = run(*launch, "--max-price", "100", expect=None).err
    assert "If it goes to vast: It runs on a third party's machine" in said
    assert "If it goes to vast: Secrets go to a third party's machine" in said
    assert not vast.created


def test_ssh_goes_direct_or_else_through_vasts_proxy(vast, provider):
    machine = vast.add_machine("box", status=vast.starting, ssh_host="ssh4.vast.invalid", ssh_port=1000)
    ways = []
    for fields in ({}, {"image_runtype": "jupyter_proxy"}, {"ports": {"22/tcp": [{"HostPort": "40022"}]}}):
        machine.overrides |= fields
        login = provider.login(only_node(provider))
        ways.append((login.user, login.address, login.port))
    assert ways == [
        ("root", "ssh4.vast.invalid", 1000),
        ("root", "ssh4.vast.invalid", 1001),
        ("root", "127.0.0.1", 40022),
    ]


def test_all_pages_are_read_with_the_credit_and_volumes(account):
    for number in range(60):
        account.add_machine(f"m{number}", RTX_4090, 1, status="stopped")
    account.credit = 3.0
    account.volumes = [{"id": 5, "label": "data", "disk_space": 720, "storage_cost": 0.1, "instances": []}]
    snapshot = next_run()
    assert (len(snapshot.nodes), snapshot.volumes[0].cost_per_hour) == (60, pytest.approx(0.1))
    assert "$3.00 of credit is left" in said_of(snapshot, "budget")


def test_an_expired_two_factor_key_is_not_taken_for_a_machine_that_is_gone(vast, provider):
    vast.add_machine("box")
    node = only_node(provider)
    vast.fail(
        None, Reply(404, {"success": False, "msg": "Session expired. Please log in again."}), times=math.inf
    )
    for call in (lambda: provider.terminate(node, soon()), lambda: provider.machine(node.key, soon())):
        with pytest.raises(ProviderError, match=r"does not accept the API key.*Session expired"):
            call()


def test_a_refusal_with_status_200_is_a_refusal(account, run):
    account.add_machine("box")
    account.fail("change", Reply(200, {"success": False, "msg": "not now"}))
    assert "Vast refused the request (not now)" in run("stop", "box", "--yes", expect=1).err


def test_no_secret_of_its_record_is_shown(account, run):
    account.add_machine("box")
    shown = run("describe", "box", "--format", "yaml").out
    assert "gpu_name: H100 SXM" in shown
    assert not [it for it in ("hf_of_its_owner", "password-in-onstart", "jupyter-token-of") if it in shown]


def test_hosts_are_verified_unless_the_config_says_otherwise(account, home, run):
    account.unverified = {H100}
    assert "sells no machine with 8x H100" in run(*LAUNCH, expect=1).err
    write_config(home, {"vast": account.settings | {"verified_only": False}})
    account.fail("launch", 400)
    assert "which Vast has not verified" in run(*LAUNCH, expect=1).err


def test_secrets_get_a_word_and_go_only_over_ssh(account, host, run, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_0123456789")
    script = 'echo "${#HF_TOKEN} $OF_THE_IMAGE key=$CONTAINER_API_KEY."'
    ran = run(
        *LAUNCH, "--secret", "HF_TOKEN", "--image", "example/trainer:1", "--follow", "--", "sh", "-c", script
    )
    assert "Secrets go to a third party's machine, whose owner can read them: HF_TOKEN" in ran.err
    assert "13 it's set key=." in ran.out
    assert not any(b"hf_0123456789" in call.raw_body for call in account.calls)
    assert account.created[0].request["image"] == "example/trainer:1"


@pytest.mark.parametrize(("flags", "gpus"), [((), 18.0), (("--spot",), 7.2)])
def test_the_price_includes_the_tasks_own_disk(account, host, run, tmp_path, flags, gpus):
    (task := tmp_path / "task.yaml").write_text("resources: {disk_size: 400}")
    assert "is over the limit" in run(*LAUNCH, task, *flags, "--max-price", gpus + 0.05, expect=1).err
    assert f"${gpus + 400 * PER_GB:.2f}/h" in run(*LAUNCH, task, *flags).err
    (machine,) = account.created
    assert (machine.request["disk"], machine.request.get("price")) == (400, 7.2 if flags else None)
    assert next_run().nodes[0].cost_per_hour == pytest.approx(gpus + 400 * PER_GB)
    task.write_text("resources: {disk_size: 501}")
    assert "no such host has a disk of 501 GB" in run(*LAUNCH, task, *flags, "--name", "big", expect=1).err


@pytest.mark.parametrize("answer", [None, "as an error", "lost"])
def test_a_contract_that_a_failed_launch_leaves_is_destroyed(account, run, answer):
    def as_an_error(call):
        call.reply.status = 400

    account.leaves_contracts = True
    account.fail("offers", times=1)
    account.fail("offers", after=True, hook=lambda call: account.set_stock(False))
    account.fail("launch", "drop" if answer == "lost" else None, after=True, hook=answer and as_an_error)
    assert "that it left is destroyed" in run(*LAUNCH, expect=1).err
    assert (len(account.created), account.machines, list(next_run().nodes)) == (1, {}, [])
    assert outcomes(run) == [("launch", "ended" if answer == "lost" else "refused")]


def test_a_contract_that_cannot_be_destroyed_is_not_lost_from_sight(account, provider):
    offer = provider.offers(soon())[0]
    account.leaves_contracts = True
    account.set_stock(False)
    account.fail("terminate", 500, times=math.inf)
    with pytest.raises(Uncertain, match=r"It left the instance \d+, which bills"):
        launch(provider, offer)
    assert "still bills" in said_of(next_run(), "stopped")


def test_a_taken_offer_gives_way_to_the_next_at_the_same_price(account, host, run):
    account.fail("launch", hook=lambda call: account.taken.add(int(call.path.split("/")[-2])))
    run("launch", "--name", "small", "--gpus", "RTX-4090", "--yes")
    assert (len(account.calls_of("launch")), len(account.machines)) == (2, 1)


def test_searches_are_kept_and_stop_with_the_daily_quota_while_teardowns_go_on(vast, provider):
    for _ in range(3):
        provider.offers(soon())
    assert len(vast.calls_of("offers")) == 2
    quota = {"success": False, "error": "search_quota_exceeded"}
    vast.fail("offers", Reply(429, quota, {"Retry-After": "40000"}), times=math.inf)
    for size in (1, 2):
        with pytest.raises(ProviderError, match="renewed at midnight UTC"):
            provider.offers(soon(), size)
    vast.add_machine("box")
    provider.terminate(only_node(provider), soon())
    assert (len(vast.calls_of("offers")), vast.machines) == (3, {})


def test_a_search_that_is_cut_short_goes_on_to_the_dearest_machines(vast, provider, monkeypatch):
    monkeypatch.setattr(market, "MOST_FOUND", 3)
    assert ("H100-SXM", 8) in {(it.gpu_model, it.gpus) for it in provider.offers(soon())}
