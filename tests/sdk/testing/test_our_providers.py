"""Every built-in provider keeps the contract. A test set to None is of a protocol that it does not have."""

import socket

import pytest
from msgspec.structs import replace

from gpufleet.providers import demo, kubernetes
from gpufleet.providers.contract import LaunchContract
from gpufleet.providers.demo import DemoSettings
from gpufleet.providers.demo.provider import DemoProvider
from gpufleet.providers.slurm import plugin as slurm_plugin
from tests.lab.image import IMAGE
from tests.lab.sshd import new_key

pytestmark = pytest.mark.slow


@pytest.fixture
def silent_url():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"


class Contract(LaunchContract):
    launch_seconds = 200
    poll_seconds = 0.2


class TestKubernetes(Contract):
    plugin_actions = kubernetes.plugin.actions
    task = replace(Contract.task, image=IMAGE)
    test_offers_keep_the_rules = None

    @pytest.fixture
    def provider(self, cluster, worker, namespace, add_node, open_kubernetes):
        add_node("contract-down", {"nvidia.com/gpu": "2"}, ready="False")
        return open_kubernetes(namespace=namespace, rates={"L4": 0.5})

    @pytest.fixture
    def hung_provider(self, cluster, open_kubernetes, silent_url, tmp_path):
        cluster.write_kubeconfig(tmp_path / "silent", cluster={"server": silent_url})
        return open_kubernetes(kubeconfig=tmp_path / "silent")


class TestSsh(Contract):
    test_offers_keep_the_rules = test_readings_are_of_the_cards_that_were_asked_for = None

    @pytest.fixture
    def provider(self, hosts, ssh_user):
        driver = hosts.start().driver
        driver.add_process(0, 1)
        driver.set(1, {"remapped_rows.failure": "Yes"})
        return ssh_user("gpu-01", rates={"H100": 2}).provider

    @pytest.fixture
    def hung_provider(self, hosts, ssh_user):
        hosts.alias("hung", hosts.hung_port())
        return ssh_user("hung").provider


class TestSlurm(Contract):
    plugin_actions = slurm_plugin.actions
    test_offers_keep_the_rules = test_a_watch_agrees_with_a_listing_and_ends_when_cancelled = None

    @pytest.fixture
    def provider(self, slurm, open_slurm):
        slurm.submit("--gres=gpu:a100:1 --array=1-3%1", until="JobArrayTaskLimit")
        slurm.submit("--gres=gpu:a100:1", user="ben", until="RUNNING")
        slurm.run("scontrol update NodeName=h100-2 State=DOWN Reason=fans")
        return open_slurm(rates={"H100": 2})

    @pytest.fixture
    def hung_provider(self, slurm, open_slurm):
        slurm.signal("slurmctld", "STOP")
        yield open_slurm()
        slurm.signal("slurmctld", "CONT")


class CloudContract(Contract):
    test_a_watch_agrees_with_a_listing_and_ends_when_cancelled = None

    @pytest.fixture
    def hung_provider(self, fake, folders, silent_url):
        return fake.provider(folders, base_url=silent_url)


class TestRunPod(CloudContract):
    task = replace(Contract.task, image="lab.invalid/trainer")

    @pytest.fixture
    def fake(self, runpod):
        return runpod

    @pytest.fixture
    def provider(self, fake, folders):
        for status in ("RUNNING", "EXITED", "ERROR"):
            fake.add_machine(status.lower(), status=status)
        fake.add_volume("datasets", 100)
        fake.add_endpoint("chat", running=1)
        return fake.provider(folders)


class VmContract(CloudContract):
    @pytest.fixture
    def provider(self, fake, folders, hosts, tmp_path):
        # All of a fake's machines are one sshd, so only one of them may be up.
        fake.run_on(hosts.start_vm("192.0.2.7"))
        fake.add_machine("theirs", status="unhealthy")
        return fake.provider(folders, ssh_key=str(new_key(tmp_path / "key")))


class TestLambda(VmContract):
    @pytest.fixture
    def fake(self, lambda_cloud):
        return lambda_cloud


class TestFluidstack(VmContract):
    @pytest.fixture
    def fake(self, fluidstack):
        return fluidstack


class TestVast(VmContract):
    @pytest.fixture
    def fake(self, vast):
        return vast


class TestAws(VmContract):
    @pytest.fixture
    def fake(self, aws):
        return aws

    @pytest.fixture
    def hung_provider(self, fake, folders, silent_url):
        return fake.provider(folders, endpoint_url=silent_url)


class TestVastSpot(TestVast):
    pool_name = "spot"


class TestAwsSpot(TestAws):
    pool_name = "spot"


class DemoContract(Contract):
    plugin_actions = demo.plugin.actions
    log_text = "\n"  # Its output is made up.
    test_a_watch_agrees_with_a_listing_and_ends_when_cancelled = test_a_hung_source_is_given_up_on = None

    @pytest.fixture
    def provider(self, site, folders):
        return DemoProvider(site, DemoSettings(site=site), folders)


@pytest.mark.parametrize("site", ["prod", "hpc", "lab"])
class TestDemoOwned(DemoContract):
    test_offers_keep_the_rules = None


@pytest.mark.parametrize("site", ["podbay"])
class TestDemoRented(DemoContract):
    pass
