from copy import deepcopy

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gpufleet.errors import Rejected
from gpufleet.providers.kubernetes.launch import pod_config
from gpufleet.providers.kubernetes.launch.merge import merge
from tests.support.kubernetes_plans import for_main


def read(config):
    return pod_config.read(config, "the test")


def merged(base, top):
    return merge(read(base), read(top)).pod["spec"]


def merged_main(base, top):
    return merged(for_main(**base), for_main(**top))["containers"][0]


def variables(**values):
    return [{"name": name, "value": value} for name, value in values.items()]


def requiring(*terms):
    """Each term is a string of label keys, all of which must exist."""
    terms = [{"matchExpressions": [{"key": key, "operator": "Exists"} for key in term]} for term in terms]
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
    return {"affinity": {"nodeAffinity": required}}


def test_containers_merge_by_name_and_an_unnamed_one_is_the_main_one():
    base = {"spec": {"containers": [{"image": "app"}, {"name": "proxy", "image": "envoy"}]}}
    top = {"spec": {"containers": [{"name": "proxy", "tty": True}, {"name": "ray-node", "workingDir": "/"}]}}
    assert merged(base, top)["containers"] == [
        {"name": "main", "image": "app", "workingDir": "/"},
        {"name": "proxy", "image": "envoy", "tty": True},
    ]


def test_two_volumes_at_one_path_leave_one_mount():
    mine = [{"name": "mine", "mountPath": "/data/"}]
    theirs = [{"name": "theirs", "mountPath": "/data", "readOnly": True}]
    assert merged_main({"volumeMounts": theirs}, {"volumeMounts": mine})["volumeMounts"] == mine


def test_one_volume_at_several_paths_keeps_every_mount():
    mounts = [{"name": "data", "mountPath": path} for path in ("/a", "/b", "/c")]
    assert merged_main({"volumeMounts": mounts[:2]}, {"volumeMounts": mounts[2:]})["volumeMounts"] == mounts


def test_variables_and_volumes_are_replaced_whole():
    variable = {"name": "A", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}
    assert merged_main({"env": variables(A="1")}, {"env": [variable]})["env"] == [variable]
    on_host, empty = {"name": "v", "hostPath": {"path": "/"}}, {"name": "v", "emptyDir": {}}
    assert merged({"spec": {"volumes": [on_host]}}, {"spec": {"volumes": [empty]}})["volumes"] == [empty]


def test_variables_keep_their_order_but_follow_those_that_they_refer_to():
    base, top = variables(A="0", B="$(A)", C="$$(E)"), variables(D="1", E="2", A="$(D)")
    assert [entry["name"] for entry in merged_main({"env": base}, {"env": top})["env"]] == list("CDABE")


def test_arguments_are_replaced_and_other_lists_are_unions():
    def container(word):
        return {"args": ["-v", word], "securityContext": {"capabilities": {"add": ["BOTH", word]}}}

    main = merged_main(container("A"), container("B"))
    assert (main["args"], main["securityContext"]["capabilities"]["add"]) == (["-v", "B"], ["BOTH", "A", "B"])
    a, b = {"key": "a"}, {"key": "b"}
    assert merged({"spec": {"tolerations": [a]}}, {"spec": {"tolerations": [b, a]}})["tolerations"] == [a, b]


def test_one_port_number_can_serve_two_protocols():
    tcp, udp = {"containerPort": 53}, {"containerPort": 53, "protocol": "UDP"}
    assert merged_main({"ports": [tcp]}, {"ports": [udp]})["ports"] == [tcp, udp]


def test_a_node_must_meet_the_required_affinity_of_both_sides():
    assert merged({"spec": requiring("a", "b")}, {"spec": requiring("x")}) == requiring("ax", "bx")


def test_null_is_unset_and_numbers_become_text_where_kubernetes_wants_text():
    main = merged_main({"image": "app"}, {"image": None, "env": variables(A=1, B=True), "args": [1.5]})
    assert main == {"name": "main", "image": "app", "env": variables(A="1", B="true"), "args": ["1.5"]}


def containing_itself():
    spec = {}
    spec["again"] = spec
    return {"spec": spec}


@pytest.mark.parametrize(
    ("config", "problem"),
    [
        ("text", "it must be a mapping"),
        ({"containers": []}, "containers is not a field of a Pod"),
        ({"spec": []}, "spec must be a mapping"),
        ({"metadata": {"name": "x"}}, "metadata.name cannot be set"),
        ({"metadata": {"labels": {"a": ["b"]}}}, "metadata.labels.a must be a single value"),
        ({"spec": {"containers": {"image": "x"}}}, "spec.containers must be a list"),
        ({"spec": {"initContainers": [{"image": "x"}]}}, "spec.initContainers[0] needs a name"),
        (for_main(env=["A=1"]), "spec.containers[0].env[0] must be a mapping"),
        (for_main(volumeMounts=[{"name": "v"}]), "volumeMounts[0] needs a mountPath"),
        (containing_itself(), "contains itself"),
    ],
)
def test_a_malformed_pod_config_says_where(config, problem):
    with pytest.raises(Rejected, match="In the test") as raised:
        read(config)
    assert problem in str(raised.value)


def some_of(**fields):
    return st.fixed_dictionaries({}, optional=fields)


def entries(**fields):
    return st.lists(st.fixed_dictionaries(fields), max_size=3)


WORDS = st.sampled_from("abc")
CONTAINERS = st.lists(
    some_of(
        name=WORDS,
        image=st.none() | WORDS,
        args=st.lists(WORDS, max_size=2),
        env=entries(name=WORDS, value=st.sampled_from(["", "1", "$(a)", "$(b)", "$(c)"])),
        volumeMounts=entries(name=WORDS, mountPath=st.sampled_from(["/", "/a", "/a/", "/b"])),
        resources=some_of(limits=st.dictionaries(WORDS, st.integers(0, 2))),
    ),
    max_size=3,
)
SPECS = some_of(
    containers=CONTAINERS,
    volumes=entries(name=WORDS, hostPath=some_of(path=WORDS)),
    tolerations=entries(key=WORDS),
    affinity=st.lists(st.text("abc", max_size=2), max_size=3).map(
        lambda terms: requiring(*terms)["affinity"]
    ),
)
PODS = some_of(metadata=some_of(labels=st.dictionaries(WORDS, WORDS)), spec=SPECS).map(read)
seeded = settings(
    derandomize=True, deadline=None, database=None, max_examples=200, suppress_health_check=list(HealthCheck)
)


@seeded
@given(PODS, PODS)
def test_merging_twice_equals_merging_once(base, top):
    once = merge(base, top).pod
    assert merge(once, top).pod == once


@seeded
@given(PODS, PODS)
def test_merging_changes_no_input_and_shares_nothing_with_it(base, top):
    def empty(value):
        if isinstance(value, dict | list):
            for item in list(value.values() if isinstance(value, dict) else value):
                empty(item)
            value.clear()

    before = deepcopy((base, top))
    empty(merge(base, top).pod)
    assert (base, top) == before
