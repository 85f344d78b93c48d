import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpufleet.providers.kubernetes.load import Measurement, parse_samples
from gpufleet.sdk.dcgm import Metric, Sample
from tests.support.manifests import GPU, H100, Mapped, node, pod


def line(metric, gpu, value, holder="", more=""):
    namespace = "ml" if holder else ""
    return f'DCGM_FI_{metric}{{gpu="{gpu}",namespace="{namespace}",pod="{holder}"{more}}} {value}'


def measure(mapped, *lines, will_be_reassigned=True):
    measurement = Measurement(mapped.node, parse_samples("\n".join(lines), set(Metric)))
    mapped.state.nodes.set_assignment("n", measurement.assignment())
    return {reading.index: reading for reading in measurement.readings(will_be_reassigned=will_be_reassigned)}


def two_jobs():
    return Mapped(node(resources={GPU: "3"}), pod("a"), pod("b"))


SWAPPED = (line("DEV_GPU_UTIL", 0, 0), line("DEV_GPU_UTIL", 1, 20, "b"), line("DEV_GPU_UTIL", 2, 90, "a"))


def test_a_job_moves_to_the_card_that_the_exporter_reports():
    mapped = two_jobs()
    readings = measure(mapped, *SWAPPED)
    loads = {card.jobs: readings[card.index].load for card in mapped.node.cards}
    assert loads == {(): 0, (mapped.jobs["b"].id,): 20, (mapped.jobs["a"].id,): 90}


def test_a_card_that_still_shows_another_job_gets_no_reading():
    assert list(measure(two_jobs(), *SWAPPED, will_be_reassigned=False)) == [1]


def test_an_outdated_assignment_of_two_pods_on_one_card_frees_no_card():
    mapped = two_jobs()
    readings = measure(mapped, line("DEV_GPU_UTIL", 0, 90, "a"), line("DEV_GPU_UTIL", 0, 5, "b"))
    assert (mapped.node.counts, readings) == ((3, 2, 1, 0, 0), {})


def test_without_pod_labels_load_is_given_only_where_it_can_be_nobody_elses():
    unlabelled = [line("DEV_GPU_UTIL", gpu, 50) for gpu in range(3)]
    assert measure(two_jobs(), *unlabelled) == {}
    assert list(measure(Mapped(node(resources={GPU: "3"}), pod(limits=3)), *unlabelled)) == [0, 1, 2]


def test_memory_heat_and_power_are_read_and_sentinels_are_not():
    values = {"FB_USED": 1024, "FB_FREE": 2560, "FB_RESERVED": 512, "GPU_TEMP": 61, "POWER_USAGE": "NaN"}
    lines = [line(f"DEV_{name}", 0, value) for name, value in values.items()]
    reading = measure(Mapped(node()), *lines, line("DEV_GPU_UTIL", 0, 9223372036854775794))[0]
    assert (reading.memory_used_gib, reading.memory_gib, reading.temperature_c) == (1, 4, 61)
    assert (reading.load, reading.power_w) == (None, None)


@pytest.mark.parametrize(
    ("metric", "value", "fault"),
    [
        ("DEV_XID_ERRORS", 79, "XID 79: fallen off the bus"),
        ("DEV_XID_ERRORS", 31, None),
        ("DEV_ROW_REMAP_FAILURE", 1, "row remapping failed"),
        ("DEV_ROW_REMAP_FAILURE", 9223372036854775794, None),
    ],
)
def test_only_hardware_errors_are_faults(metric, value, fault):
    assert measure(Mapped(node()), line(metric, 0, value))[0].fault == fault


def test_the_card_that_the_device_plugin_withdrew_is_the_faulty_one():
    mapped = Mapped(node(allocatable={GPU: "7"}))
    measure(mapped, line("DEV_XID_ERRORS", 3, 79))
    assert [card.index for card in mapped.node.cards if card.state == "unavailable"] == [3]


def test_mig_slices_give_their_card_a_weighted_load():
    resources = {GPU: "1", "nvidia.com/mig-3g.40gb": "1", "nvidia.com/mig-1g.10gb": "1"}
    mapped = Mapped(
        node(resources=resources, labels=H100 | {f"{GPU}.count": "2"}),
        pod("a", {"nvidia.com/mig-3g.40gb": "1"}),
    )
    readings = measure(
        mapped,
        line("PROF_GR_ENGINE_ACTIVE", 0, 0.8, "a", ',GPU_I_PROFILE="3g.40gb",GPU_I_ID="1"'),
        line("PROF_GR_ENGINE_ACTIVE", 0, 0, "", ',GPU_I_PROFILE="1g.10gb",GPU_I_ID="2"'),
    )
    assert (readings[0].load, [card.state for card in mapped.node.cards]) == (60, ["used", "free"])


def escaped(text):
    return text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")


@settings(derandomize=True, deadline=None)
@given(st.dictionaries(st.text("abc_", min_size=1), st.text()), st.floats(allow_nan=False))
def test_any_sample_survives_the_text_format(labels, value):
    written = ",".join(f'{key}="{escaped(text)}"' for key, text in labels.items())
    text = f"# HELP m x\nm_other 1\nm{{{written}}} {value} 1700000000\r\n"
    assert list(parse_samples(text, {"m"})) == [Sample("m", labels, value)]


@settings(derandomize=True, deadline=None)
@given(st.text('m{}"\\=, a1\n') | st.text())
def test_a_damaged_line_costs_no_other(damage):
    assert list(parse_samples(f"m{damage}\nm 5", {"m"}))[-1] == Sample("m", {}, 5)
