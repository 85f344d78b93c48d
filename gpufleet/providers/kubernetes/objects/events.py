"""Events."""

from datetime import datetime

from gpufleet.providers.kubernetes.objects.common import Fields, Object, Reference


class EventSeries(Fields, frozen=True):
    count: int = 1
    last_observed_time: datetime | None = None


class EventObject(Object, frozen=True):
    involved_object: Reference = Reference()
    type: str = ""
    reason: str = ""
    message: str = ""
    count: int = 1
    last_timestamp: datetime | None = None
    event_time: datetime | None = None
    series: EventSeries | None = None

    @property
    def last_seen(self) -> datetime | None:
        in_series = self.series.last_observed_time if self.series else None
        return in_series or self.last_timestamp or self.event_time or self.metadata.creation_timestamp
