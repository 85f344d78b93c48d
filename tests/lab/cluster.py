"""A real control plane on loopback: etcd, kube-apiserver, the scheduler and the controllers."""

import base64
import json
import secrets
import shutil
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.lab.admin import AdminApi, Refused
from tests.lab.certificates import Authority
from tests.lab.daemons import Daemons, free_ports
from tests.lab.tools import tool
from tests.support.waiting import wait_for

MARKER = ".gpufleet-lab"
SERVER_NAME = "api.lab.invalid"  # also in the server's certificate
MEMBER_NAMESPACE = "team-a"
WORKER_NODE = "worker"
CGROUPS = Path("/sys/fs/cgroup")
RBAC = "/apis/rbac.authorization.k8s.io/v1"
DEFINITIONS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
# Most test nodes have no kubelet, so the controllers that would evict or collect their pods stay off.
CONTROLLERS = (
    "job,cronjob,endpointslice,deployment,replicaset,statefulset,daemonset,garbagecollector,namespace,"
    "resourcequota,clusterrole-aggregation,ttl-after-finished,disruption,persistentvolume-binder"
)


class Cluster:
    """Lives in `folder`, which must be empty. Every kubeconfig that it writes has one context, `lab`."""

    def __init__(self, folder, *, detached=False):
        self.folder = folder
        self.daemons = Daemons(folder, detached=detached)
        self.port, self._etcd_port, self._peer_port = free_ports(3)
        self.server = f"https://127.0.0.1:{self.port}"
        self.authority = Authority()
        self.authority_file = folder / "ca.crt"
        self.tokens = {"admin": secrets.token_hex(16), "member": secrets.token_hex(16)}

        folder.chmod(0o700)
        (folder / MARKER).touch()
        self.authority_file.write_bytes(self.authority.certificate)
        self.kubeconfig = self.write_kubeconfig(folder / "kubeconfig")
        self.member_kubeconfig = self.write_kubeconfig(
            folder / "kubeconfig-member", user={"token": self.tokens["member"]}, namespace=MEMBER_NAMESPACE
        )
        self.api = AdminApi(self.server, self.authority.client_tls(), self.tokens["admin"])

    def start(self):
        hosts = "127.0.0.1", "localhost", SERVER_NAME
        self.authority.for_server(*hosts, names_issuer_key=False).save(self.folder, "server")
        (self.folder / "tokens.csv").write_text(
            f"{self.tokens['admin']},admin,1,system:masters\n{self.tokens['member']},member,2,team-a\n"
        )
        self._start_etcd()
        self.start_apiserver()
        common = f"--kubeconfig={self.kubeconfig}", "--leader-elect=false", "--secure-port=0"
        self.daemons.start(
            "controllers", tool("kube-controller-manager"), *common, f"--controllers={CONTROLLERS}"
        )
        self.daemons.start("scheduler", tool("kube-scheduler"), *common)
        self.api.create("/api/v1/namespaces", {"metadata": {"name": MEMBER_NAMESPACE}})
        self._bind("member", "edit", MEMBER_NAMESPACE)
        self.daemons.wait_for(lambda: self._may("member", "list", "", "pods", MEMBER_NAMESPACE), "the roles")

    def stop(self):
        self.api.close()
        dismantle(self.folder, self.daemons)

    def start_apiserver(self):
        self.daemons.start(
            "apiserver",
            tool("kube-apiserver"),
            f"--etcd-servers=http://127.0.0.1:{self._etcd_port}",
            "--bind-address=127.0.0.1",
            f"--secure-port={self.port}",
            "--advertise-address=10.216.0.1",
            "--endpoint-reconciler-type=none",
            "--service-cluster-ip-range=10.214.0.0/16",
            f"--tls-cert-file={self.folder}/server.crt",
            f"--tls-private-key-file={self.folder}/server.key",
            f"--client-ca-file={self.authority_file}",
            f"--token-auth-file={self.folder}/tokens.csv",
            f"--service-account-key-file={self.folder}/server.key",
            f"--service-account-signing-key-file={self.folder}/server.key",
            "--service-account-issuer=https://lab.invalid",
            "--authorization-mode=RBAC",
            "--allow-privileged",
            "--kubelet-preferred-address-types=InternalIP",
            "--disable-admission-plugins=TaintNodesByCondition,ServiceAccount",
        )
        self.daemons.wait_for(lambda: self.api.exists("/readyz"), "the API server")

    def stop_apiserver(self):
        self.daemons.stop("apiserver")

    def restart_apiserver(self):
        self.stop_apiserver()
        self.start_apiserver()

    def kubectl(self, *args, stdin=None, kubeconfig=None):
        """Its standard output. A failure fails the test."""
        options = f"--kubeconfig={kubeconfig or self.kubeconfig}", f"--cache-dir={self.folder}/kubectl"
        command = [tool("kubectl"), *options, *map(str, args)]
        result = subprocess.run(command, input=stdin or "", capture_output=True, text=True)
        assert result.returncode == 0, f"kubectl {args}: {result.stderr}"
        return result.stdout

    def write_kubeconfig(self, path, *, user=None, cluster=None, namespace="default"):
        """The administrator's, unless `user` replaces the credentials. `cluster` adds or overrides keys."""
        address = {
            "server": self.server,
            "certificate-authority": str(self.authority_file),
            **(cluster or {}),
        }
        document = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "lab",
            "clusters": [{"name": "lab", "cluster": address}],
            "users": [{"name": "lab", "user": {"token": self.tokens["admin"]} if user is None else user}],
            "contexts": [
                {"name": "lab", "context": {"cluster": "lab", "user": "lab", "namespace": namespace}}
            ],
        }
        path.write_text(json.dumps(document, indent=1))
        return path

    def add_user(self, *, rules=(), namespace_rules=(), namespace="default"):
        """The kubeconfig of a new user. RBAC `rules` hold everywhere, `namespace_rules` in `namespace`."""
        name = f"user-{secrets.token_hex(4)}"
        self.grant(name, rules)
        self.grant(name, namespace_rules, namespace)
        pair = self.authority.for_user(name)
        user = {
            "client-certificate-data": base64.b64encode(pair.certificate).decode(),
            "client-key-data": base64.b64encode(pair.key).decode(),
        }
        return self.write_kubeconfig(self.folder / f"kubeconfig-{name}", user=user, namespace=namespace)

    def grant(self, user, rules, namespace=None):
        """Returns once the server honours the rules."""
        if not rules:
            return
        role = f"{user}-{secrets.token_hex(4)}"
        self.api.create(f"{RBAC}/clusterroles", {"metadata": {"name": role}, "rules": list(rules)})
        self._bind(user, role, namespace)
        verb, group, resource = (rules[0][key][0] for key in ("verbs", "apiGroups", "resources"))
        wait_for(lambda: self._may(user, verb, group, resource, namespace), "the new role")

    def add_node(self, name, resources=None, labels=None, *, allocatable=None, ready="True", spec=None):
        """A node without a kubelet: pods are scheduled there, and never run."""
        capacity = {"cpu": "192", "memory": "2Ti", "pods": "110", **(resources or {})}
        labels = {"kubernetes.io/hostname": name, "kubernetes.io/os": "linux", **(labels or {})}
        status = {
            "capacity": capacity,
            "allocatable": {**capacity, **(allocatable or {})},
            "conditions": [{"type": "Ready", "status": ready}],
        }
        node = {"metadata": {"name": name, "labels": labels}, "spec": spec or {}, "status": status}
        return self.api.create("/api/v1/nodes", node)

    def add_condition(self, node, type, status="True", **more):
        path = f"/api/v1/nodes/{node}"
        others = [it for it in self.api.get(path)["status"]["conditions"] if it["type"] != type]
        condition = {"type": type, "status": status, **more}
        self.api.patch(f"{path}/status", {"status": {"conditions": [*others, condition]}})

    @contextmanager
    def custom_kind(self, api_version, kind, scope="Namespaced"):
        """A CRD with no controller, which takes any fields, a status too."""
        (group, version), plural = api_version.split("/"), f"{kind.lower()}s".replace("cys", "cies")
        schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
        versions = [{"name": version, "served": True, "storage": True, "schema": schema}]
        spec = {
            "group": group,
            "scope": scope,
            "versions": versions,
            "names": {"kind": kind, "plural": plural},
        }
        self.api.create(DEFINITIONS, {"metadata": {"name": f"{plural}.{group}"}, "spec": spec})
        try:
            wait_for(lambda: self.api.exists(f"/apis/{api_version}/{plural}"), "the new kind")
            wait_for(lambda: api_version in self._served_versions(), "discovery to list the new kind")
            yield
        finally:
            self.api.delete(path := f"{DEFINITIONS}/{plural}.{group}")
            wait_for(lambda: not self.api.exists(path), "the kind to go")

    def _served_versions(self):
        return {it["groupVersion"] for group in self.api.get("/apis")["groups"] for it in group["versions"]}

    def remove_pods(self, path, **selectors):
        """Returns once no pod is listed there. The real kubelet gets to stop its own, freeing their GPUs."""

        def none_left():
            pods = self.api.items(path, **selectors)
            for pod in pods:
                own_path = "/api/v1/namespaces/{namespace}/pods/{name}".format_map(pod["metadata"])
                self.api.delete(own_path, grace=int(pod["spec"].get("nodeName") == WORKER_NODE))
                if pod["metadata"].get("finalizers"):
                    with suppress(Refused):
                        self.api.patch(own_path, {"metadata": {"finalizers": None}})
            return not pods

        wait_for(none_left, f"the pods in {path} to go")

    def _start_etcd(self):
        clients, peers = f"http://127.0.0.1:{self._etcd_port}", f"http://127.0.0.1:{self._peer_port}"
        self.daemons.start(
            "etcd",
            tool("etcd"),
            f"--data-dir={self.folder}/etcd",
            f"--listen-client-urls={clients}",
            f"--advertise-client-urls={clients}",
            f"--listen-peer-urls={peers}",
            f"--initial-advertise-peer-urls={peers}",
            f"--initial-cluster=default={peers}",
            "--unsafe-no-fsync",
        )

    def _bind(self, user, role, namespace):
        binding = {
            "metadata": {"name": f"{user}-{role}"},
            "subjects": [{"kind": "User", "name": user}],
            "roleRef": {"kind": "ClusterRole", "name": role},
        }
        collection = f"namespaces/{namespace}/rolebindings" if namespace else "clusterrolebindings"
        self.api.create(f"{RBAC}/{collection}", binding)

    def _may(self, user, verb, group, resource, namespace):
        resource, _, part = resource.partition("/")
        action = {
            "verb": verb,
            "group": group,
            "resource": resource,
            "subresource": part,
            "namespace": namespace,
        }
        review = {"spec": {"user": user, "resourceAttributes": action}}
        return self.api.create("/apis/authorization.k8s.io/v1/subjectaccessreviews", review)["status"][
            "allowed"
        ]


def dismantle(folder, daemons):
    daemons.stop_all()
    # Containers that were still running leave their control groups behind.
    for container in folder.glob("containerd/io.containerd.grpc.v1.cri/*/*"):
        for group in (*CGROUPS.glob(f"k8s.io/{container.name}"), *CGROUPS.glob(f"*/k8s.io/{container.name}")):
            wait_for(lambda group=group: _removed(group), f"the processes in {group} to end")
    shutil.rmtree(folder, ignore_errors=True)


def _removed(group):
    with suppress(OSError):
        group.rmdir()
    return not group.exists()


def rule(verbs, resources, group=""):
    """An RBAC rule: `rule("get list", "pods pods/log")`."""
    return {"verbs": verbs.split(), "resources": resources.split(), "apiGroups": [group]}
