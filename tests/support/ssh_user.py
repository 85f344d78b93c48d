import secrets

from gpufleet.deadline import Deadline
from gpufleet.model import OWNED_TIER, Offer, Task
from gpufleet.providers.ssh import SshSettings
from gpufleet.providers.ssh.provider import SshProvider
from gpufleet.sdk.protocols import LogOptions
from gpufleet.tasks.bundle import pack
from tests.support.waiting import wait_for


def soon():
    return Deadline(120)


class SshUser:
    """Calls an `ssh` provider in the order that the fleet does."""

    def __init__(self, folders, **settings):
        self.provider = SshProvider("lab", SshSettings(**settings), folders)
        self.progress = []

    def inventory(self):
        return self.provider.inventory(soon())

    def node(self):
        [node] = self.inventory().nodes
        return node

    def job(self, name="train"):
        return next((job for job in self.inventory().jobs if job.name == name), None)

    def plan(self, name="train", gpus=1, **fields):
        task = Task(name=name, gpus=gpus, **fields)
        offer = Offer(provider="lab", key="own", gpu_model=task.gpu_model, gpus=1, tier=OWNED_TIER)
        return self.provider.plan(task, offer, secrets.token_hex(6))

    def launch(self, name="train", **fields):
        plan = self.plan(name, **fields)
        bundle = (
            pack(plan.task, self.provider.folders.cache, self._note, soon()) if plan.task.uploads else None
        )
        launched = self.provider.submit(plan, soon())
        self.provider.hand_over(plan, launched, bundle, self._note, soon())
        job = self.job(name)
        assert (job.key, job.launch_id) == (launched.key, plan.launch_id)
        return job

    def finished(self, name="train"):
        return wait_for(lambda: (job := self.job(name)).finished and job, f"{name} to finish")

    def stream(self, job, deadline=None, **options):
        return self.provider.logs(job, job.replicas[0], LogOptions(**options), deadline or soon())

    def log(self, job, **options):
        return b"".join(self.stream(job, **options)).decode()

    def await_log(self, job, text):
        wait_for(lambda: text in self.log(job), f"{text!r} in the log")

    def end(self, job):
        notes = self.provider.terminate(job, soon())
        assert self.provider.remains(job, soon()) is None
        return notes

    def _note(self, step, fraction=None):
        self.progress.append((step, fraction))
