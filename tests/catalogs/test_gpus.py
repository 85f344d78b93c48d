import csv

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpufleet.catalogs.gpus import canonical_name, known_names, matches, spec
from tests.support.requirements import third_party

SPELLINGS = {
    "H100-SXM": ["NVIDIA H100 80GB HBM3", "H100 (80 GB SXM5)", "H100_SXM5_80GB", "H100-MEGA-80GB", "h100sxm"],
    "H100-PCIe": ["NVIDIA H100 PCIe", "gpu_1x_h100_pcie", "H100_PCIE_80GB"],
    "H100-NVL": ["NVIDIA H100 NVL", "2x-H100_NVL-32-65536"],
    "H100": ["h100", "nvidia-h100-80gb", "H100_NVLINK_80GB"],
    "H200": ["NVIDIA-H200", "H200 SXM", "nvidia-h200-141gb"],
    "H200-NVL": ["NVIDIA H200 NVL"],
    "GH200": ["NVIDIA GH200 480GB", "GH200 (96 GB)"],
    "A100": ["a100", "nvidia-tesla-a100"],
    "A100-80GB": ["nvidia-a100-80gb", "A100_NVLINK_80GB"],
    "A100-80GB-SXM": ["NVIDIA-A100-SXM4-80GB", "gpu_8x_a100_80gb_sxm4", "A100 (80 GB SXM4)"],
    "A100-40GB-PCIe": ["NVIDIA-A100-PCIE-40GB"],
    "V100-32GB-SXM": ["Tesla V100-SXM2-32GB"],
    "A10": ["NVIDIA-A10", "A10 (24 GB PCIe)"],
    "A10G": ["A10g"],
    "L4": ["NVIDIA-L4"],
    "L40": ["L40_48GB"],
    "L40S": ["NVIDIA-L40S"],
    "RTX-A6000": ["A6000", "RTXA6000", "NVIDIA-RTX-A6000"],
    "RTX-6000": ["Quadro RTX 6000", "RTX6000"],
    "RTX-6000-Ada": ["NVIDIA RTX 6000 Ada Generation", "RTX_6000Ada", "RTX_A6000_ADA_48GB"],
    "RTX-PRO-6000": ["NVIDIA-RTX-PRO-6000-Blackwell-Server-Edition", "RTXPRO6000"],
    "RTX-PRO-6000-Workstation": ["RTXPRO6000WS", "RTX PRO 6000 WK"],
    "RTX-PRO-6000-MaxQ": ["NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition"],
    "RTX-PRO-6000-MIG-24GB": [
        "NVIDIA RTX PRO 6000 Blackwell Server Edition MIG 1g.24gb",
        "PRO 6000 MIG 24GB",
    ],
    "RTX-4080-Super": ["NVIDIA GeForce RTX 4080 SUPER", "RTX_4080S"],
    "MI300X": ["AMD_Instinct_MI300X_OAM"],
    "MI325X": ["AMD_Instinct_MI325_OAM"],
    "TPU-v5e": ["tpu-v5-lite-podslice", "tpu-v5litepod-8"],
    "TPU-v6e": ["tpu-v6e-slice", "tpu-v6e-8"],
    "Gaudi2": ["HL-225", "gaudi 2"],
    "Trainium": ["trainium", "trn1.2xlarge"],
}


@pytest.mark.parametrize(("name", "spellings"), SPELLINGS.items())
def test_every_spelling_gives_one_name(name, spellings):
    assert {canonical_name(spelling) for spelling in spellings} == {name}


@pytest.mark.parametrize("raw", ["NVIDIA Z900", "NVIDIA A1000", "NVIDIA GeForce RTX 4090 Laptop GPU", "L400"])
def test_an_unknown_card_keeps_its_own_name(raw):
    assert canonical_name(raw, 96) == raw
    assert spec(raw) is None


@pytest.mark.parametrize(
    ("raw", "memory", "name"),
    [
        ("A100", 38.6, "A100-40GB"),
        ("A100 SXM", 80, "A100-80GB-SXM"),
        ("A100", 320, "A100"),
        ("A100-40GB", 80, "A100-40GB"),
        ("H100", 80, "H100"),
    ],
)
def test_memory_tells_the_size_where_the_name_does_not(raw, memory, name):
    assert canonical_name(raw, memory) == name


@pytest.mark.parametrize(
    ("wanted", "model", "expected"),
    [
        (None, None, True),
        ("H100", None, False),
        ("h100", "H100-PCIe", True),
        ("A100", "A100-80GB-SXM", True),
        ("a100-80gb", "A100-80GB-SXM", True),
        ("A100-80GB", "A100-40GB-SXM", False),
        ("A100-80GB", "A100", False),
        ("H100-SXM", "H100", False),
        ("H100-80GB", "H100-SXM", True),
        ("H100-80GB", "H100-NVL", False),
        ("H200-SXM", "H200", True),
        ("H200-SXM", "H200-NVL", False),
        ("H200", "GH200", False),
        ("A10", "A10G", False),
        ("L4", "L40", False),
        ("MI300", "MI300X", True),
        ("RTX-PRO-6000", "RTX-PRO-6000-MIG-24GB", False),
        ("z900", "NVIDIA Z900 96GB", True),
        ("Z90", "NVIDIA Z900", False),
        ("NVIDIA", "NVIDIA Z900", False),
    ],
)
def test_a_request_matches_only_cards_that_are_sure_to_meet_it(wanted, model, expected):
    assert matches(wanted, model) is expected


def test_specifications_leave_open_what_the_name_does():
    assert spec("H100-NVL") == ("H100-NVL", "NVIDIA", 94)
    assert spec("mi300x") == ("MI300X", "AMD", 192)
    assert spec("A100").memory_gib is None
    assert spec(None) is None


@settings(derandomize=True, deadline=None)
@given(
    st.sampled_from(known_names()), st.sampled_from(" -_"), st.sampled_from([str.upper, str.lower, str.title])
)
def test_case_and_separators_never_matter(name, separator, recase):
    assert canonical_name(recase(f"NVIDIA-{name}".replace("-", separator))) == name


def test_every_known_name_is_its_own_canonical_name():
    assert [canonical_name(name) for name in known_names()] == list(known_names())


@settings(derandomize=True, deadline=None)
@given(
    st.lists(st.text(max_size=6) | st.sampled_from([*known_names(), "MIG", "80GB", "SXM", "NVL"])).map(
        " ".join
    ),
    st.none() | st.floats(),
)
def test_any_text_gives_a_stable_name_that_matches_itself(raw, memory):
    name = canonical_name(raw, memory)
    assert canonical_name(name) == name
    assert matches(name, name)


@pytest.mark.parametrize(
    ("file", "column"),
    [
        ("runpod-gpu-types", "id"),
        ("runpod-gpu-types", "name"),
        ("lambda", "AcceleratorName"),
        ("fluidstack", "InstanceType"),
        ("vast", "InstanceType"),
        ("vast", "AcceleratorName"),
    ],
)
def test_vendors_price_lists_hold_no_unknown_card(file, column):
    with third_party(f"reference/prices/{file}.csv").open() as rows:
        names = {row[column] for row in csv.DictReader(rows)} - {""}
    assert names
    assert [name for name in names if spec(name) is None] == []
