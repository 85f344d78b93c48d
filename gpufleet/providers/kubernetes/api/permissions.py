"""Asking the cluster what we may do, as `kubectl auth can-i` does."""

from typing import NamedTuple

import msgspec

from gpufleet.providers.kubernetes.api.client import Client
from gpufleet.sdk import Deadline

ACCESS_REVIEWS = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"


class Permission(NamedTuple):
    verb: str
    resource: str  # as `kubectl create role` takes it: `jobs.batch`, `pods/log`

    def __str__(self) -> str:
        return f"{self.verb} {self.resource}"

    def attributes(self, namespace: str) -> dict[str, str]:
        kind, _, part = self.resource.partition("/")
        plural, _, group = kind.partition(".")
        return {
            "verb": self.verb,
            "group": group,
            "resource": plural,
            "subresource": part,
            "namespace": namespace,
        }


class _Verdict(msgspec.Struct):
    allowed: bool = False


class _Review(msgspec.Struct):
    status: _Verdict


def may(client: Client, permission: Permission, namespace: str, deadline: Deadline) -> bool:
    """An empty `namespace` means all of them."""
    question = {"spec": {"resourceAttributes": permission.attributes(namespace)}}
    return client.send("POST", ACCESS_REVIEWS, question, _Review, deadline).status.allowed
