import pytest

from gpufleet.providers.kubernetes.load import Measurement, parse_samples
from gpufleet.sdk.amd_exporter import with_amd_translated
from gpufleet.sdk.dcgm import has_load
from tests.support.manifests import Mapped, container, node, pod

AMD = "amd.com/gpu"


def scrape(prefix, devices):
    lines = (
        f'{prefix}gpu_{name}{{gpu_id="{number}",namespace="ml",{labels}}} {value}'
        for number, (labels, metrics) in enumerate(devices)
        for name, values in metrics.items()
        for value in (values if isinstance(values, list) else [values])
    )
    return with_amd_translated(parse_samples("\n".join(lines), set()))


def readings(mapped, samples):
    return list(Measurement(mapped.node, samples).readings(will_be_reassigned=True))


@pytest.mark.parametrize("prefix", ["", "amd_", "site_a_"])
def test_its_metrics_are_read_under_any_prefix(prefix):
    busy = {
        "gfx_activity": 91,
        "used_vram": 1024,
        "total_vram": 196608,
        "health": 1,
        "ecc_uncorrect_total": 0,
    }
    busy |= {"power_usage": 0, "package_power": 600, "junction_temperature": 70, "edge_temperature": 0}
    devices = [
        ('pod=""', {"gfx_busy_instantaneous": [10, 30], "total_vram": 196608, "health": 0}),
        ('pod="a"', busy),
        ('pod=""', {"gfx_activity": 0, "ecc_uncorrect_total": 3}),
    ]
    mapped, samples = Mapped(node(resources={AMD: "3"}), pod("a", {AMD: "1"})), scrape(prefix, devices)
    assert has_load(samples)
    assert Measurement(mapped.node, samples).assignment().cards_of == {("ml", "a"): (1,)}
    assert [
        (it.load, it.memory_used_gib, it.memory_gib, it.power_w, it.temperature_c, it.fault)
        for it in readings(mapped, samples)
    ] == [
        (20, None, None, None, None, "its exporter reports it unhealthy"),
        (91, 1, 192, 600, 70, None),
        (0, None, None, None, None, "uncorrected ECC errors: 3"),
    ]


def test_partitions_are_put_down_to_their_card():
    split = 'serial_number="s0",gpu_compute_partition_type="dpx"'
    devices = [
        (split, {"gfx_activity": 40, "power_usage": 300, "used_vram": 1024}),
        (split, {"power_usage": 0, "used_vram": 2048}),
        ('serial_number="s1",gpu_compute_partition_type="spx"', {"gfx_activity": 5}),
    ]
    found = readings(Mapped(node(resources={AMD: "2"})), scrape("", devices))
    assert [(it.index, it.load, it.power_w, it.memory_used_gib) for it in found] == [
        (0, 40, 300, 3),
        (1, 5, None, None),
    ]


@pytest.mark.parametrize(
    ("labels", "image", "port"),
    [
        ({"app": "release-amdgpu-metrics-exporter"}, "mirror/exporter", 5000),
        ({"app.kubernetes.io/name": "metrics-exporter"}, "rocm/device-metrics-exporter:v1", 5000),
        ({"app.kubernetes.io/name": "metrics-exporter"}, "redis-exporter", None),
    ],
)
def test_its_pod_is_known_by_its_labels(labels, image, port):
    exporter = pod("exporter", 0, containers=[container(image=image)])
    exporter["metadata"]["labels"] = labels
    found = Mapped(node(resources={AMD: "1"}), exporter).node.handle.exporter
    assert (found and found.port) == port
