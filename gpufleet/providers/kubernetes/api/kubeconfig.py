"""Finds and merges kubeconfig files by kubectl's rules, and resolves a context into an `Access`."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypeVar
from urllib.parse import urlsplit

import msgspec
from msgspec.structs import replace

from gpufleet.providers.kubernetes.api.schema import (
    FETCH_AGAIN,
    Cluster,
    Context,
    User,
    as_provider_error,
    to_secret,
)
from gpufleet.sdk import ProviderError
from gpufleet.sdk.files import Located, load_yaml

EntryT = TypeVar("EntryT", Context, Cluster, User)

IN_CLUSTER = "in-cluster"  # the name of the context that a pod's service account stands for
SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
KINDS = ("context", "cluster", "user")
# kubectl reads YAML 1.1, which has more words for true and false.
_SWITCHES = ("insecure-skip-tls-verify", "disable-compression", "provideClusterInfo")
_TRUTH = {"y": True, "yes": True, "on": True, "n": False, "no": False, "off": False}
_TRUTH |= {spell(word): truth for word, truth in _TRUTH.items() for spell in (str.title, str.upper)}


class Access(msgspec.Struct, frozen=True, kw_only=True):
    """One context: where its server is, and how to prove who we are. Its paths are absolute."""

    context: str
    server: str  # with a scheme, and no final slash
    namespace: str
    cluster: Cluster
    user: User
    user_name: str = ""
    user_file: Path | None = None  # where the user is defined
    files: tuple[Path, ...] = ()  # all that were merged


class Entry(msgspec.Struct, frozen=True):
    """Left unchecked until it is used, so that a broken entry fails only the contexts that use it."""

    file: Path
    line: int | None
    body: object

    def __repr__(self) -> str:
        return f"{self.file}:{self.line}"  # The body may hold tokens.


class Kubeconfig(msgspec.Struct, frozen=True):
    files: tuple[Path, ...] = ()
    current_context: str | None = None
    entries: dict[tuple[str, str], Entry] = {}  # by kind and name

    @property
    def contexts(self) -> Sequence[str]:
        return sorted(name for kind, name in self.entries if kind == "context")

    def access(self, context: str | None = None) -> Access:
        """Resolve a context, or else the current one. It opens no file and runs no plugin."""
        name = context or self.current_context
        if not name or ("context", name) not in self.entries:
            raise self._no_such_context(name)
        chosen, _ = self._entry(Context, name, name)
        cluster, cluster_file = self._entry(Cluster, chosen.cluster, name)
        user, user_file = User(), None
        server = _server(cluster, cluster_file)
        if chosen.user and (("user", chosen.user) in self.entries or server.startswith("https:")):
            user, user_file = self._entry(User, chosen.user, name)
            user = _with_absolute_paths(user, user_file.parent)
        authority = _resolve(cluster_file.parent, cluster.certificate_authority)
        return Access(
            context=name,
            server=server,
            namespace=chosen.namespace or "default",
            cluster=replace(cluster, certificate_authority=authority),
            user=user,
            user_name=chosen.user,
            user_file=user_file,
            files=self.files,
        )

    def _entry(self, shape: type[EntryT], name: str, context: str) -> tuple[EntryT, Path]:
        kind = shape.__name__.lower()
        entry = self.entries.get((kind, name))
        if entry is None:
            cause = f"Context '{context}' uses the {kind} '{name}', which no kubeconfig file defines"
            raise ProviderError(cause, FETCH_AGAIN)
        try:
            return msgspec.convert(_without_blanks(entry.body), shape, dec_hook=to_secret), entry.file
        except msgspec.ValidationError as error:
            cause = f"{entry.file}:{entry.line}: the {kind} '{name}' is not valid: {error}"
            raise ProviderError(
                cause, "Correct it, with quotes around text that looks like a number."
            ) from None

    def _no_such_context(self, name: str | None) -> ProviderError:
        if not self.contexts:
            return ProviderError(
                "Found no kubeconfig with a context in it",
                "Put one at ~/.kube/config, or name it in KUBECONFIG or in the provider's `kubeconfig`.",
            )
        cause = f"The kubeconfig has no context '{name}'" if name else "The kubeconfig has no current context"
        return ProviderError(cause, f"Pass --context with one of: {', '.join(self.contexts)}.")


def load_kubeconfig(path: Path | None = None) -> Kubeconfig:
    """`path` alone, which must exist; else KUBECONFIG or ~/.kube/config; else this pod's service account."""
    if path is not None:
        return merge([path.expanduser()])
    listed = os.environ.get("KUBECONFIG", "").split(os.pathsep)
    candidates = [_from_home(name) for name in listed if name] or [Path.home() / ".kube/config"]
    found = merge([file for file in dict.fromkeys(candidates) if _may_exist(file)])
    return found if found.contexts else _in_cluster() or found


def merge(files: Sequence[Path]) -> Kubeconfig:
    """The first file to define a name, or the current context, wins."""
    files = tuple(file.absolute() for file in files)
    current, entries = "", dict[tuple[str, str], Entry]()
    for file in files:
        with as_provider_error():
            document = load_yaml(file, "kubeconfig").given()
            if not current and "current-context" in document:
                current = document["current-context"].text()
            entries = _entries(document, file) | entries
    return Kubeconfig(files, current or None, entries)


def _from_home(name: str) -> Path:
    try:
        return Path(name).expanduser()
    except RuntimeError:  # `~nobody/config`
        return Path(name)


def _may_exist(file: Path) -> bool:
    try:
        return file.exists()
    except OSError:
        return True  # Reading it will say what is wrong.


def _entries(document: dict[str, Located], file: Path) -> dict[tuple[str, str], Entry]:
    entries = {}
    for kind in KINDS:
        for item in document[f"{kind}s"].items() if f"{kind}s" in document else ():
            keys = item.given()
            name = keys["name"].text() if "name" in keys else ""
            if (kind, name) in entries:
                raise item.error(f"the {kind} '{name}' is defined twice", "Remove one of them.")
            entries[kind, name] = Entry(file, item.line, _data(keys[kind]) if kind in keys else {})
    return entries


def _data(located: Located) -> object:
    if isinstance(located.value, Mapping):
        return {key: _data(entry) for key, entry in located.value.items()}
    if located.key in _SWITCHES and isinstance(located.value, str) and not located.quoted:
        return _TRUTH.get(located.value, located.data())
    return located.data()


def _without_blanks(body: object) -> object:
    """To kubectl, `null` and an empty string mean that the key is absent."""
    if not isinstance(body, dict):
        return body
    return {key: _without_blanks(value) for key, value in body.items() if value not in (None, "")}


def _server(cluster: Cluster, file: Path) -> str:
    server = cluster.server.strip().rstrip("/")
    if "://" not in server:
        authority = cluster.certificate_authority or cluster.certificate_authority_data
        server = f"{'https' if authority or cluster.insecure_skip_tls_verify else 'http'}://{server}"
    try:
        parts = urlsplit(server)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and server.isascii():
            return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
    except ValueError:
        pass
    raise ProviderError(f"{file}: the cluster's `server` is not an address", "Write it as https://HOST:PORT.")


def _with_absolute_paths(user: User, folder: Path) -> User:
    plugin = user.exec
    if plugin and os.sep in plugin.command:  # A bare name is looked up in PATH.
        plugin = replace(plugin, command=_resolve(folder, plugin.command))
    return replace(
        user,
        client_certificate=_resolve(folder, user.client_certificate),
        client_key=_resolve(folder, user.client_key),
        token_file=_resolve(folder, user.token_file),
        exec=plugin,
    )


def _resolve(folder: Path, name: str) -> str:
    return name and str(folder / name)


def _in_cluster() -> Kubeconfig | None:
    host, port = os.environ.get("KUBERNETES_SERVICE_HOST"), os.environ.get("KUBERNETES_SERVICE_PORT")
    token = SERVICE_ACCOUNT / "token"
    if not (host and port and _may_exist(token)):
        return None
    try:
        own_namespace = (SERVICE_ACCOUNT / "namespace").read_text().strip()
    except OSError:
        own_namespace = ""
    namespace = os.environ.get("POD_NAMESPACE") or own_namespace
    server = f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}"
    bodies = {
        "context": {"cluster": IN_CLUSTER, "user": IN_CLUSTER, "namespace": namespace},
        "cluster": {"server": server, "certificate-authority": "ca.crt"},
        "user": {"tokenFile": "token"},
    }
    return Kubeconfig(
        (), IN_CLUSTER, {(kind, IN_CLUSTER): Entry(token, None, bodies[kind]) for kind in KINDS}
    )
