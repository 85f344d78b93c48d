"""Short ways to drive a cloud provider in tests."""

from gpufleet.deadline import Deadline
from gpufleet.model import Task
from gpufleet.sdk.protocols import LogOptions
from tests.support.waiting import wait_for

LAUNCH_ID = "0123456789ab"


def soon():
    """A deadline that only ends a test that has failed."""
    return Deadline(120)


def plan(provider, offer=None, launch_id=LAUNCH_ID, **task):
    offer = offer or next(offer for offer in provider.offers(soon()) if offer.gpus)
    return provider.plan(Task(**{"name": "train", "gpus": offer.gpus, **task}), offer, launch_id)


def launch(provider, offer=None, **task):
    return provider.submit(plan(provider, offer, **task), soon())


def only_node(provider):
    (node,) = provider.inventory(soon()).nodes
    return node


def job_once(provider, *statuses):
    """The first job, once it has one of these statuses."""

    def look():
        return next((job for job in provider.inventory(soon()).jobs if job.status in statuses), None)

    return wait_for(look, f"a job that is {statuses}")


def log_of(provider, job, **options):
    return b"".join(provider.logs(job, job.replicas[0], LogOptions(**options), soon())).decode()
