"""Asks the cluster who we are and what we may do, as `kubectl auth` does. Mostly for `gpufleet doctor`."""

from collections.abc import Iterator, Sequence
from http import HTTPStatus
from typing import Literal, NamedTuple

import msgspec

from gpufleet.providers.kubernetes.api.client import ApiError, Client
from gpufleet.sdk import Check, Deadline, ProviderError
from gpufleet.sdk.threads import in_parallel

ACCESS_REVIEWS = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
IDENTITY_REVIEWS = "/apis/authentication.k8s.io/v1/selfsubjectreviews"
REVIEW_UNAVAILABLE = (HTTPStatus.NOT_FOUND, HTTPStatus.FORBIDDEN)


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


class _Decision(msgspec.Struct):
    allowed: bool = False


class _AccessReview(msgspec.Struct):
    status: _Decision


def can_i(client: Client, permission: Permission, namespace: str, deadline: Deadline) -> bool:
    """An empty `namespace` means all of them."""
    question = {"spec": {"resourceAttributes": permission.attributes(namespace)}}
    return client.send("POST", ACCESS_REVIEWS, question, _AccessReview, deadline).status.allowed


class Ability(NamedTuple):
    name: str
    needs: str
    otherwise: str = ""
    severity: Literal["warning", "failed"] = "warning"

    @property
    def permissions(self) -> list[Permission]:
        return [Permission(*need.split()) for need in self.needs.split(", ")]


CLUSTER_ABILITIES = (
    Ability("see nodes", "list nodes", "capacity is unknown"),
    Ability("see all jobs", "list pods, list jobs.batch", "free GPUs are unknown"),
    Ability("read GPU load", "get pods/proxy", "it takes a Role beside dcgm-exporter, or `prometheus_url`"),
)
NAMESPACE_ABILITIES = (
    Ability("see jobs", "list pods", severity="failed"),
    Ability("see queued jobs and quota", "list jobs.batch, list resourcequotas"),
    Ability("get live updates", "watch pods, watch jobs.batch", "gpufleet polls"),
    Ability("read events", "list events"),
    Ability("read logs", "get pods, get pods/log"),
    Ability("open shells and upload files", "get pods, get pods/exec, create pods/exec"),
    Ability("launch", "create jobs.batch, get jobs.batch, patch jobs.batch"),
    Ability("launch with secrets or on several nodes", "create secrets, create services"),
    Ability("tear down", "delete jobs.batch, delete pods"),
)


class _Version(msgspec.Struct, rename="camel"):
    git_version: str


class _UserInfo(msgspec.Struct):
    username: str = ""
    groups: tuple[str, ...] = ()


class _Identity(msgspec.Struct, rename="camel"):
    user_info: _UserInfo = msgspec.field(default_factory=_UserInfo)


class _Review(msgspec.Struct):
    status: _Identity


def access_checks(client: Client, namespaces: Sequence[str], deadline: Deadline) -> Iterator[Check]:
    """A failure to reach the cluster or to log in is the last check."""
    try:
        yield from _server_checks(client, deadline)
        yield from _identity_checks(client, deadline)
        yield from _permission_checks(client, namespaces, deadline)
    except ProviderError as error:
        yield Check(outcome="failed", finding=error.cause, fix=error.fix or None)


def _server_checks(client: Client, deadline: Deadline) -> Iterator[Check]:
    access = client.access
    source = ", ".join(map(str, access.files)) or "this pod's service account"
    yield Check(outcome="ok", finding=f"Context {access.context}, from {source}")
    version = client.get("/version", _Version, deadline).git_version
    yield Check(outcome="ok", finding=f"Kubernetes {version} at {access.server}")
    if access.cluster.insecure_skip_tls_verify:
        yield Check(
            outcome="warning",
            finding="The server's certificate is not checked",
            fix="Replace `insecure-skip-tls-verify` in the kubeconfig with `certificate-authority`.",
        )


def _identity_checks(client: Client, deadline: Deadline) -> Iterator[Check]:
    try:
        person = client.send("POST", IDENTITY_REVIEWS, {}, _Review, deadline).status.user_info
    except ApiError as error:
        if "system:anonymous" in error.message:
            cause = "The cluster treats you as an anonymous user"
            raise ProviderError(cause, "Give the context's user credentials in the kubeconfig.") from None
        if error.status in REVIEW_UNAVAILABLE:
            return  # Clusters before 1.28 cannot tell.
        raise
    groups = ", ".join(group for group in person.groups if group != "system:authenticated")
    yield Check(outcome="ok", finding=f"Logged in as {person.username}" + (f" ({groups})" if groups else ""))


def _permission_checks(client: Client, namespaces: Sequence[str], deadline: Deadline) -> Iterator[Check]:
    try:
        yield from _ability_checks(client, "", CLUSTER_ABILITIES, deadline)
        for namespace in dict.fromkeys(namespaces):
            yield from _ability_checks(client, namespace, NAMESPACE_ABILITIES, deadline)
    except ApiError as error:
        if error.status not in REVIEW_UNAVAILABLE:
            raise
        yield Check(outcome="warning", finding=f"The cluster does not say what you may do: {error.cause}")


def _allowed(
    client: Client, asked: Sequence[Permission], namespace: str, deadline: Deadline
) -> set[Permission]:
    answers = in_parallel(lambda permission: can_i(client, permission, namespace, deadline), asked)
    return {permission for permission, yes in zip(asked, answers, strict=True) if yes}


def _ability_checks(
    client: Client, namespace: str, abilities: Sequence[Ability], deadline: Deadline
) -> Iterator[Check]:
    asked = list({permission for ability in abilities for permission in ability.permissions})
    allowed = _allowed(client, asked, namespace, deadline)
    where, role = (
        (f"In {namespace}", "a Role there") if namespace else ("Across the cluster", "a ClusterRole")
    )
    if granted := [ability.name for ability in abilities if allowed.issuperset(ability.permissions)]:
        yield Check(outcome="ok", finding=f"{where} you may {', '.join(granted)}")
    for ability in abilities:
        if lacking := [str(permission) for permission in ability.permissions if permission not in allowed]:
            effect = f", so {ability.otherwise}" if ability.otherwise else ""
            yield Check(
                outcome=ability.severity,
                finding=f"{where} you may not {ability.name}{effect}",
                fix=f"Ask the cluster's administrator for {role} that allows: {', '.join(lacking)}.",
            )
