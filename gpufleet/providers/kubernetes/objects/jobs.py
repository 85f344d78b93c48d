"""Batch Jobs, and what can hold one back: quotas and Kueue."""

from datetime import datetime

import msgspec

from gpufleet.providers.kubernetes.objects.common import Conditions, Fields, Object
from gpufleet.providers.kubernetes.objects.pods import PodSpec
from gpufleet.providers.kubernetes.quantities import Quantities


class PodTemplate(Fields, frozen=True):
    spec: PodSpec = PodSpec()


class JobSpec(Fields, frozen=True):
    parallelism: int = 1
    completions: int | None = None
    backoff_limit: int = 6
    pod_failure_policy: Fields | None = None
    suspend: bool = False
    active_deadline_seconds: int | None = None
    template: PodTemplate = PodTemplate()


class JobState(Conditions, frozen=True):
    succeeded: int = 0
    failed_indexes: str = ""  # `0,2-4`: those that have used up a `backoffLimitPerIndex`
    start_time: datetime | None = None


class JobObject(Object, frozen=True):
    spec: JobSpec = JobSpec()
    status: JobState = JobState()


class QuotaState(Fields, frozen=True):
    hard: Quantities = msgspec.field(default_factory=dict)
    used: Quantities = msgspec.field(default_factory=dict)


class QuotaObject(Object, frozen=True):
    spec: QuotaState = QuotaState()
    status: QuotaState = QuotaState()


class KueueWorkloadObject(Object, frozen=True):
    status: Conditions = Conditions()
