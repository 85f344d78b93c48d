import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpufleet.model import Node, Slice
from gpufleet.sdk.ssh.probe import host_rows, parse_probe
from tests.lab.amd_smi import VERSIONS, amd_smi, device, rocm_smi, topology

NODE = Node(provider="lab", key="a", name="a")
NO_NVIDIA = {"cards": "timeout: failed to run command\nexit 127"}
FOUR = [
    device("0000:0c:00.0", pids=[(70, 0)]),
    device("0000:22:00.0", load=97, pids=[(70, 2**30)]),
    device("0000:af:00.0", used=9000),
    device("0001:df:00.0", used="N/A", load="N/A"),
]


def sections_of(devices, version="7"):
    lines = (f"{path}:{line}" for path, text in topology(devices).items() for line in text.splitlines())
    found = {**NO_NVIDIA, "kfd": "\n".join(lines)}
    if version in VERSIONS:
        return found | {f"amd {name}": text for name, text in amd_smi(devices, version).items()}
    return found | dict(zip(("rocm", "rocm pids"), rocm_smi(devices, version), strict=True))


def rows(sections):
    return host_rows(parse_probe(sections), NODE)


@pytest.mark.parametrize("version", [*VERSIONS, "Card series", "Card Series"])
def test_every_version_gives_the_same_cards_and_processes(version):
    sections = sections_of(FOUR if version in VERSIONS else FOUR[:3], version)
    node, [job] = rows(sections)
    expected = [("free", 0), ("used", 97), ("used", 0), ("unknown", None)]
    assert [(card.state, card.load) for card in node.cards] == expected[: 4 if version in VERSIONS else 3]
    first = node.cards[0]
    assert (first.memory_gib, first.memory_used_gib, first.temperature_c, first.power_w) == (
        191.98,
        0.28,
        41,
        140,
    )
    assert (node.gpu_model, parse_probe(sections).driver) == ("MI300X", "6.8.5")
    assert (job.name, job.gpus, node.cards[1].jobs) == ("python3-70", 1, (job.id,))


@pytest.mark.parametrize("version", VERSIONS)
def test_uncorrected_errors_are_a_fault(version):
    [card] = rows(sections_of([device("0000:0c:00.0", errors=2)], version))[0].cards
    assert (card.state, card.fault) == ("unavailable", "uncorrected ECC errors: 2")


@pytest.mark.parametrize(
    ("name", "model"),
    [("MI300X-O", "MI300X"), ("Instinct MI210", "MI210"), ("Arcturus GL-XL [Instinct MI100]", "MI100")],
)
def test_names_become_the_catalogs(name, model):
    assert rows(sections_of([device("0000:0c:00.0", name=name)]))[0].gpu_model == model


def test_the_two_dies_of_an_mi250_are_one_card():
    name = "AMD INSTINCT MI250 (MCM) OAM AC MBA"
    dies = [device(f"0000:{bus}:00.0", name=name, total=65520, used=10) for bus in ("c1", "c6", "c9", "ce")]
    dies[3]["load"] = 80
    cards = parse_probe(sections_of(dies)).cards
    assert [(it.model, it.memory_mib, it.load, it.ordinals) for it in cards] == [
        ("MI250", 131040, 0, (3, 2)),
        ("MI250", 131040, 40, (1, 0)),
    ]


def test_partitions_are_slices_of_one_card():
    parts = [device(f"0000:0c:00.{part}", load="N/A" if part else 12) for part in range(8)]
    node, _ = rows(sections_of([*parts, device("0000:22:00.0")]))
    assert [(card.index, card.state, card.load) for card in node.cards] == [
        (0, "unavailable", 12),
        (1, "free", 0),
    ]
    assert node.slices == (Slice(name="cpx", total=8, used=0),)


def test_a_card_is_not_free_if_no_job_could_be_kept_to_it_or_a_process_has_no_known_card():
    assert rows(sections_of(FOUR[:1]) | {"kfd": ""})[0].counts.unknown == 1
    assert rows(sections_of(FOUR[:2], "Card Series") | {"rocm pids": ""})[0].counts.free == 0


def test_a_driver_that_is_not_loaded_is_the_hosts_fault_unless_it_has_other_cards():
    failed = {"amd list": "ERROR:root:Unable to detect any GPU devices"}
    info = parse_probe(NO_NVIDIA | failed)
    assert (info.cards, info.fault) == (None, f"amd-smi lists no cards: {failed['amd list']}")
    assert parse_probe({"cards": "0, GPU-a, NVIDIA L4", **failed}).fault is None


def test_a_processors_own_graphics_hide_no_broken_nvidia_driver():
    integrated = sections_of([device("0000:0c:00.0", name="AMD Radeon Graphics", total=512, used=20)])
    info = parse_probe(integrated | {"cards": "Failed to initialize NVML: Driver/library version mismatch"})
    assert (info.cards, "mismatch" in info.fault) == (None, True)


def test_a_host_may_have_both_vendors_cards():
    node, _ = rows(sections_of(FOUR[:1]) | {"cards": "0, GPU-a, NVIDIA L4"})
    assert [(card.index, node.model_of(card)) for card in node.cards] == [(0, "L4"), (1, "MI300X")]


KEYS = "gpu gpu_data bdf value unit usage gfx_activity process_list process_info pid ecc uncorrectable"
LEAVES = st.sampled_from([0, -1, 1e999, 10**30, None, True, "N/A", "0000:0c:00.0", ""])
JSON = st.recursive(LEAVES, lambda it: st.lists(it) | st.dictionaries(st.sampled_from(KEYS.split()), it))


@settings(derandomize=True, deadline=None, max_examples=100, suppress_health_check=["too_slow"])
@given(st.sampled_from(["amd static", "amd metric", "amd process"]), JSON)
def test_no_reply_breaks_the_reader_or_loses_a_listed_card(section, value):
    reply = [{**value, "gpu": 0}] if isinstance(value, dict) else value
    node, _ = rows(sections_of(FOUR[:1]) | {section: json.dumps(reply)})
    assert len(node.cards) == 1
