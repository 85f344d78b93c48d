"""What every kind of object has."""

from datetime import datetime

import msgspec


class Fields(msgspec.Struct, frozen=True, kw_only=True, rename="camel", gc=False):
    """Every field has a default, so that one odd object cannot fail a whole list."""


class Named(Fields, frozen=True):
    name: str = ""


class Reference(Fields, frozen=True):
    api_version: str = ""
    kind: str = ""
    name: str = ""
    uid: str = ""
    controller: bool = False

    @property
    def group(self) -> str:
        return self.api_version.rpartition("/")[0]


class Metadata(Fields, frozen=True):
    name: str = ""
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    owner_references: tuple[Reference, ...] = ()
    creation_timestamp: datetime | None = None
    deletion_timestamp: datetime | None = None
    deletion_grace_period_seconds: int | None = None

    @property
    def controller(self) -> Reference | None:
        for owner in self.owner_references:
            if owner.controller:
                return owner
        return None


class Object(Fields, frozen=True):
    metadata: Metadata = Metadata()


class Condition(Fields, frozen=True):
    type: str = ""
    status: str = ""
    reason: str = ""
    message: str = ""
    last_transition_time: datetime | None = None


class Conditions(Fields, frozen=True):
    conditions: tuple[Condition, ...] | None = None

    def condition(self, name: str, status: str | None = None) -> Condition | None:
        for condition in self.conditions or ():
            if condition.type == name and status in (None, condition.status):
                return condition
        return None
