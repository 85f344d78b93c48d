from typing import Any

from gpufleet.model import Task
from gpufleet.sdk.ssh import jobs

check_task, has_job = jobs.check_task, jobs.has_job


def job_preview(task: Task, environment: dict[str, str]) -> dict[str, Any]:
    return jobs.JobSpec(task=task, launch_id="", environment=environment, runtimes=()).preview()
