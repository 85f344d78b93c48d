import json
import re

import pytest
import yaml

from gpufleet.deadline import Deadline
from gpufleet.providers.kubernetes.checks import access_checks
from tests.support.requirements import REPOSITORY


@pytest.fixture
def checks(client_for):
    return lambda kubeconfig, *namespaces: list(
        access_checks(client_for(kubeconfig), namespaces, Deadline(120))
    )


def findings(checks, outcome):
    return "\n".join(check.finding for check in checks if check.outcome == outcome)


def test_an_administrator_is_told_where_and_who_they_are(cluster, checks):
    found = checks(cluster.kubeconfig, "default")
    version = json.loads(cluster.kubectl("get", "--raw=/version"))["gitVersion"]
    assert {check.outcome for check in found} == {"ok"}
    assert f"Kubernetes {version} at {cluster.server}\nLogged in as admin (system:masters)" in findings(
        found, "ok"
    )


def test_a_namespace_only_user_is_told_what_to_ask_for(cluster, checks):
    found = checks(cluster.member_kubeconfig, "team-a", "default")
    assert re.search("In team-a you may see jobs.*launch.*tear down", findings(found, "ok"))
    assert "team-a" not in findings(found, "warning")
    assert findings(found, "failed") == "In default you may not see jobs"
    nodes = next(check for check in found if "capacity is unknown" in check.finding)
    assert nodes.fix.endswith("a ClusterRole that allows: list nodes.")


def test_the_roles_in_the_manual_allow_everything(cluster, checks):
    manual = (REPOSITORY / "docs/providers/kubernetes-access.md").read_text()
    viewer, user = yaml.safe_load_all(re.search(r"```yaml\n(.*?)```", manual, re.DOTALL)[1])
    kubeconfig = cluster.add_user(rules=viewer["rules"], namespace_rules=user["rules"])
    assert {check.outcome for check in checks(kubeconfig, "default")} == {"ok"}


@pytest.mark.parametrize(
    ("user", "message"),
    [({"token": "wrong-token"}, "did not accept the credentials"), ({}, "anonymous user")],
)
def test_a_failed_login_is_the_last_check(cluster, checks, tmp_path, user, message):
    last = checks(cluster.write_kubeconfig(tmp_path / "config", user=user), "default")[-1]
    assert (last.outcome, message in last.finding, bool(last.fix)) == ("failed", True, True)


def test_an_unchecked_certificate_is_a_warning(cluster, checks, tmp_path):
    address = {"certificate-authority": None, "insecure-skip-tls-verify": True}
    found = checks(cluster.write_kubeconfig(tmp_path / "config", cluster=address))
    assert findings(found, "warning") == "The server's certificate is not checked"


def test_a_cluster_that_cannot_say_who_we_are_still_says_what_we_may_do(checks, faulty_proxy):
    faulty_proxy.answer("selfsubjectreviews", 404)
    assert checks(faulty_proxy.kubeconfig)[-1].finding.startswith("Across the cluster you may see nodes")


def test_a_cluster_that_will_not_say_what_we_may_do_is_only_a_warning(checks, faulty_proxy):
    faulty_proxy.answer("selfsubjectaccessreviews", 403)
    last = checks(faulty_proxy.kubeconfig)[-1]
    assert (last.outcome, "does not say" in last.finding) == ("warning", True)
