"""What else a team shares: one config, snoozes, load history, and leases that live on their jobs."""

import json
from datetime import timedelta

import pytest

from gpufleet.config import load_config
from gpufleet.errors import UsageError
from tests.lab.cluster import rule
from tests.support.command import write_config
from tests.support.listing import create_pod
from tests.support.manifests import pod_spec
from tests.support.spending import LAUNCH, states
from tests.support.waiting import wait_for

TEAM = {
    "providers": {"lab": {"type": "ssh", "hosts": ["a"]}, "old": {"type": "ssh", "hosts": ["b"]}},
    "team": {"store": "store"},
    "idle": {"after": "2h", "load_percent": 10},
}


@pytest.fixture
def team_file(tmp_path):
    (folder := tmp_path / "etc").mkdir(mode=0o755)
    (path := folder / "team.yaml").write_text(json.dumps(TEAM))
    path.chmod(0o644)
    return path


def test_the_including_file_wins_key_by_key(home, team_file):
    own = write_config(
        home, {"old": None, "mine": {"type": "runpod"}}, include=team_file, idle={"after": "1h"}
    )
    config = load_config(own)
    assert list(config.providers) == ["lab", "mine"]
    assert (config.idle.after_seconds, config.idle.load_percent) == (3600, 10)
    assert config.store == team_file.parent / "store"


@pytest.mark.parametrize(
    ("spoil", "why"),
    [
        (lambda path: path.chmod(0o664), "others than its owner can write"),
        (lambda path: path.parent.chmod(0o777), "others than its owner can write"),
        (lambda path: path.unlink(), "team.yaml"),
        (lambda path: path.write_text("include: team.yaml"), "cannot include another"),
        (lambda path: path.write_text("\nidle: {aftr: 1h}"), "team.yaml:2"),
        (
            lambda path: path.write_text("team: {store: 'mysql://u:hunter2-hunter2@db'}"),
            "neither a folder nor",
        ),
    ],
)
def test_an_included_file_that_cannot_be_trusted_or_read_is_refused(home, team_file, spoil, why):
    spoil(team_file)
    with pytest.raises(UsageError, match=why):
        load_config(write_config(home, {}, include=team_file))


@pytest.mark.slow
def test_teammates_see_the_same_waste_and_each_others_snoozes(ann, bob, runpod, clock):
    runpod.load = 0
    runpod.add_machine("box").created_at -= timedelta(days=1)
    for _ in range(18):
        ann.look()
        clock.skip(minutes=5)
    (hers,), (his,) = ([it for it in user.look().problems if it.kind == "idle"] for user in (ann, bob))
    assert (his.since, his.cost_per_hour) == (hers.since, hers.cost_per_hour)
    with bob.fleet() as fleet:
        fleet.snooze([his], fleet.collect(120), 7200, "loading data")
    (seen,) = (it for it in ann.look().problems if it.kind == "idle")
    assert (seen.snoozed_by, seen.snooze_note) == ("bob", "loading data")
    assert 7100 < (seen.snoozed_until - clock()).total_seconds() <= 7200


def test_replacing_a_teammates_snooze_says_so(ann, bob, runpod):
    runpod.add_machine("box", status="EXITED")
    ann("snooze", "box", "3d", "--note", "has the checkpoint")
    assert "This replaces the snooze of ann" in bob("snooze", "box", "off").err
    assert not any(it.snoozed_until for it in ann.look().problems)


def test_a_read_only_copy_silences_nothing_for_the_team(ann, runpod):
    runpod.add_machine("box", status="EXITED")
    assert "under --read-only" in ann("--read-only", "snooze", "box", "3d", expect=2).err
    assert not any(it.snoozed_until for it in ann.look().problems)


def test_people_who_share_a_login_each_own_what_they_launch(ann, bob, runpod):
    ann(*LAUNCH)
    assert bob.row("train", "jobs")["owner"] == "ann"
    assert ["train" in user("ls", "--mine").out for user in (ann, bob)] == [True, False]
    bob("down", "tr*", "--yes", expect=1)
    assert runpod.machines


def on_own_provider(member, name, settings):
    user = member(name, None)
    user.providers = {f"{name}-lab": settings}
    return user.configure(None)


def extend_and_enforce(ann, bob, clock):
    assert "private" not in ann("lease", "train", "1h", "--yes").err
    assert "ann set its lease" in bob("lease", "train", "7d", "--yes").err
    clock.skip(hours=2)
    assert ann.reap() == []
    assert ann.row("train", "jobs")["lease_set_by"] == "bob"
    clock.skip(days=7)
    assert states(ann.reap()) == ["gone"]


def test_on_an_ssh_host_a_lease_lives_in_the_jobs_folder_and_needs_no_store(hosts, member, clock, home):
    hosts.start("gpu-01")
    ann, bob = (on_own_provider(member, it, {"type": "ssh", "hosts": ["gpu-01"]}) for it in ("ann", "bob"))
    for user in (ann, bob):
        (user.home / ".ssh").symlink_to(home / ".ssh")
    ann("launch", "--name", "train", "--gpus", "1", "--yes", "--", "sleep", "600")
    extend_and_enforce(ann, bob, clock)


@pytest.fixture
def bare_pod(cluster, namespace, member):
    """Makes a pod, and users who may do to pods what `verbs` say."""

    def user(name, *verbs):
        kubeconfig = cluster.add_user(namespace_rules=[rule(" ".join(verbs), "pods")], namespace=namespace)
        return on_own_provider(
            member, name, {"type": "kubernetes", "kubeconfig": kubeconfig, "namespace": namespace}
        )

    create_pod(cluster, namespace, "train", pod_spec())
    return user


def test_on_a_cluster_a_lease_is_an_annotation_and_needs_no_store(bare_pod, clock):
    ann, bob = (bare_pod(it, "get", "list", "watch", "patch", "delete") for it in ("ann", "bob"))
    extend_and_enforce(ann, bob, clock)


def test_a_lease_takes_the_right_to_destroy(bare_pod):
    said = bare_pod("eve", "get", "list", "watch", "patch")("lease", "train", "1m", "--yes", expect=None)
    assert said.code
    assert "delete" in said.err


def test_a_copy_of_an_object_inherits_no_lease(bare_pod, cluster, namespace):
    ann, path = (
        bare_pod("ann", "get", "list", "watch", "patch", "delete"),
        f"/api/v1/namespaces/{namespace}/pods",
    )
    ann("lease", "train", "1h", "--yes")
    annotations = cluster.api.get(f"{path}/train")["metadata"]["annotations"]
    create_pod(cluster, namespace, "copy", pod_spec(), annotations=annotations)
    wait_for(lambda: len(ann.look().jobs) == 2)
    assert {it.name: bool(it.lease_expires_at) for it in ann.look().jobs} == {"train": True, "copy": False}
