"""The provider's parts together, on the real kubelet."""

from gpufleet.model import OWNED_TIER, Offer, Task
from gpufleet.sdk.protocols import LogOptions
from tests.support.listing import listed_job, listed_node, soon


def test_a_launch_is_listed_at_once_and_keeps_its_log_and_exit_code(worker, namespace, open_kubernetes):
    provider = open_kubernetes(namespace=namespace)
    model = listed_node(provider, worker.name).gpu_model
    task = Task(name="hello", gpus=2, image=worker.image, command=("sh", "-c", "echo trained; exit 3"))
    offer = Offer(provider="k8s", key=model, gpu_model=model, gpus=2, tier=OWNED_TIER)
    plan = provider.plan(task, offer, "0123456789ab")
    launched = provider.submit(plan, soon())
    provider.hand_over(plan, launched, None, lambda step, fraction=None: None, soon())

    listed = {job.key: job for job in provider.inventory(soon()).jobs}[launched.key]
    assert (listed.launch_id, listed.gpus, listed.gpu_model) == ("0123456789ab", 2, "L4")
    job = listed_job(provider, namespace, launched.name, lambda job: job.finished)
    assert (job.status, job.exit_code, job.gpus_held) == ("failed", 3, 0)
    assert b"".join(provider.logs(job, job.replicas[0], LogOptions(), soon())) == b"trained\n"


def test_the_administrator_passes_every_check(open_kubernetes):
    assert {check.outcome for check in open_kubernetes().checks(soon())} == {"ok"}
