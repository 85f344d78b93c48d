"""What Lambda and Fluidstack do alike, against a real sshd."""

import math

import pytest

from gpufleet.errors import Rejected
from gpufleet.model import Task
from gpufleet.tasks.bundle import pack
from tests.lab.sshd import new_key
from tests.support.renting import job_once, launch, log_of, only_node, plan, soon
from tests.support.waiting import wait_for


@pytest.fixture(params=["lambda_cloud", "fluidstack"])
def vendor(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def key(tmp_path):
    return new_key(tmp_path / "key")


def test_a_key_that_the_account_has_is_reused_whatever_its_comment(vendor, folders, key):
    vendor.ssh_keys["laptop"] = " ".join(
        [*key.with_suffix(".pub").read_text().split()[:2], "another comment"]
    )
    launch(vendor.provider(folders, ssh_key=str(key)))
    assert list(vendor.ssh_keys) == ["laptop"]
    assert "laptop" in str(vendor.created[0].request)


def test_a_new_key_is_registered_once_even_if_the_answer_is_lost(vendor, folders):
    vendor.fail("add_key", "drop", after=True)
    provider = vendor.provider(folders)
    launch(provider)
    launch(provider)
    assert (len(vendor.ssh_keys), len(vendor.calls_of("add_key")), len(vendor.created)) == (1, 1, 2)


@pytest.mark.parametrize("operation", ["list_keys", "add_key"])
def test_trouble_with_the_key_is_known_to_have_rented_nothing(vendor, folders, operation):
    vendor.fail(operation, 500, times=math.inf)
    with pytest.raises(Rejected):
        launch(vendor.provider(folders))
    assert not vendor.calls_of("launch")


def test_doctor_names_the_key_that_a_launch_would_use(vendor, folders, home):
    def last_check(**settings):
        return list(vendor.provider(folders, **settings).checks(soon()))[-1]

    (home / ".ssh").mkdir()
    locked = new_key(home / ".ssh/id_ed25519", passphrase="locked up")
    refusal = last_check(ssh_key=str(locked))
    assert (refusal.outcome, "ssh-add" in refusal.fix) == ("warning", True)
    assert "the first launch makes one" in last_check().finding
    assert not folders.state.exists()
    assert str(new_key(home / ".ssh/id_ecdsa")) in last_check().finding


def test_a_machine_that_does_not_answer_is_listed_with_unknown_load(vendor, folders, key):
    vendor.add_machine("silent")
    provider = vendor.provider(folders, ssh_key=str(key))
    inventory = provider.inventory(soon())
    assert (inventory.nodes[0].status, inventory.partial) == ("ready", None)
    assert list(provider.readings(inventory.nodes, soon())) == []


def test_a_workdir_arrives_and_its_job_is_followed_measured_and_torn_down(vendor, folders, hosts, tmp_path):
    vendor.run_on(hosts.start_vm("192.0.2.7", gpus=8))
    (tmp_path / "code").mkdir()
    (tmp_path / "code/hello.txt").write_text("from the workdir\n")
    provider, steps = vendor.provider(folders), []
    planned = plan(provider, workdir=tmp_path / "code", run="cat hello.txt; exit 3")
    bundle = pack(Task(name="train", workdir=tmp_path / "code"), tmp_path, lambda *_: None, soon())
    launched = provider.submit(planned, soon())
    vendor.fail("get_machine", 429, times=3)
    provider.hand_over(planned, launched, bundle, lambda step, fraction=None: steps.append(step), soon())

    another_dashboard = vendor.provider(folders)
    job = job_once(another_dashboard, "failed")
    assert (job.name, job.exit_code) == ("train", 3)
    assert "from the workdir" in log_of(another_dashboard, job, follow=True)
    assert any("Waiting" in step for step in steps)
    node = only_node(another_dashboard)
    assert len(wait_for(lambda: list(another_dashboard.readings([node], soon())))) == 8
    another_dashboard.terminate(node, soon())
    assert not vendor.machines
