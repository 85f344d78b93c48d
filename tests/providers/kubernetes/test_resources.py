import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpufleet.providers.kubernetes.objects import PodSpec
from gpufleet.providers.kubernetes.resources import accelerators, parse_quantity, pod_requests
from tests.support.manifests import GPU, container


def requests(**spec):
    return pod_requests(msgspec.convert(spec, PodSpec))


@pytest.mark.parametrize(
    ("text", "value"),
    [("1500m", 1.5), ("1536Mi", 1.5 * 2**30), ("1k", 1000), ("1E3", 1000), ("1E", 1e18), (".5", 0.5), (2, 2)],
)
def test_quantities_are_read(text, value):
    assert parse_quantity(text) == value


@pytest.mark.parametrize("text", ["", "1K", "1GB", "1mi", "m", "nan", "1 Gi"])
def test_what_the_server_would_refuse_is_no_quantity(text):
    assert parse_quantity(text) is None


def test_an_absurd_amount_is_capped():
    assert parse_quantity("1e999") == parse_quantity("9Ei") == 2**63


@settings(derandomize=True, deadline=None)
@given(st.integers(0, 10**9))
def test_every_spelling_of_an_amount_agrees(amount):
    spellings = [f"{amount}k", f"{amount}e3", f"+{amount * 1000}.", f"{amount * 10**6}m"]
    assert {parse_quantity(text) for text in spellings} == {amount * 1000}
    assert parse_quantity(f"{amount}Gi") == parse_quantity(f"{amount * 1024}Mi")


@settings(derandomize=True, deadline=None)
@given(st.text() | st.text("0123456789.eE+-kKmMiG"))
def test_any_text_is_a_finite_quantity_or_none(text):
    value = parse_quantity(text)
    assert value is None or abs(value) < float("inf")


def test_a_pod_needs_the_larger_of_its_start_and_its_run_plus_overhead():
    init = [container({"cpu": "5"}), container({"cpu": "2"}, restartPolicy="Always"), container({"cpu": "4"})]
    assert requests(initContainers=init, containers=[container({"cpu": "3"})], overhead={"cpu": "1"}) == {
        "cpu": 7
    }


@pytest.mark.parametrize(("policy", "held"), [("Always", 3), ("", 2)])
def test_only_a_sidecar_adds_to_the_main_container(policy, held):
    assert requests(initContainers=[container(1, restartPolicy=policy)], containers=[container(2)]) == {
        GPU: held
    }


def test_pod_level_requests_replace_cpu_but_never_gpus():
    whole_pod = {"requests": {"cpu": "8", GPU: "8"}}
    assert requests(containers=[container({"cpu": "1", GPU: "2"})], resources=whole_pod) == {"cpu": 8, GPU: 2}


def test_network_devices_are_no_accelerators():
    asked = {"nvidia.com/rdma_ib": 1, "vpc.amazonaws.com/efa": 4, "nvidia.com/mig-1g.5gb.me": 1}
    assert accelerators(asked) == (("nvidia.com/mig-1g.5gb.me", 1),)
