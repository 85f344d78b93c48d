from hypothesis import given, settings
from hypothesis import strategies as st

from gpufleet.model import Node
from gpufleet.sdk.ssh.probe import host_rows, parse_probe

NODE = Node(provider="lab", key="a", name="a")
JOB = "job 0123456789ab"
SECTIONS = ("host", "cards", "apps", "health", "remapped", "slices", "processes", "containers", JOB)
WORDS = (
    *(
        "0",
        "1",
        "99999999999",
        "-1",
        "nan",
        "1e999",
        "²",
        "[N/A]",
        "GPU-a",
        "GPU 0:",
        "  MIG 1g",
        "index",
        "Yes",
    ),
    *(
        ", ",
        ",",
        " ",
        "\n",
        "exit ",
        "btime ",
        "ticks ",
        "created ",
        "inspected ",
        '{"name": "a"}',
        "0, GPU-a, ",
    ),
    "Unable to determine the device handle for GPU",
)
GARBLE = st.lists(st.sampled_from(WORDS) | st.text(max_size=3), max_size=25).map("".join)
BLANK = st.sampled_from(
    ["[N/A]", "N/A", "[Not Supported]", "[Insufficient Permissions]", "[Unknown Error]", ""]
)
READING = st.integers(0, 100) | BLANK


@settings(derandomize=True, deadline=None, max_examples=150, suppress_health_check=["too_slow"])
@given(st.dictionaries(st.sampled_from(SECTIONS), GARBLE))
def test_no_output_breaks_the_reader(sections):
    info = parse_probe(sections)
    gpus = host_rows(info, NODE)[0].cards or ()
    assert len({gpu.index for gpu in gpus}) == len(info.cards or ())
    assert info.cards is not None or info.fault


@settings(derandomize=True, deadline=None, suppress_health_check=["too_slow"])
@given(st.lists(st.tuples(READING, READING), min_size=1, max_size=16), st.booleans())
def test_every_card_is_counted_and_a_blank_is_never_zero_or_free(readings, processes_known):
    rows = [
        f"{i}, GPU-{i}, NVIDIA L4, 1, 23034, {used}, {load}, 30, 9" for i, (used, load) in enumerate(readings)
    ]
    info = parse_probe({"cards": "\n".join(rows), "apps": "exit 0" if processes_known else "exit 4"})
    for gpu, (used, load) in zip(host_rows(info, NODE)[0].cards, readings, strict=True):
        assert gpu.load == (load if isinstance(load, int) else None)
        assert gpu.state == ("free" if processes_known and isinstance(used, int) else "unknown")


def test_a_short_row_is_still_a_card():
    row = "0, NVIDIA H100, [N/A], [Insufficient Permissions], [Not Supported]"
    info = parse_probe({"cards": row, "apps": "exit 0"})
    node, _ = host_rows(info, NODE)
    [gpu] = node.cards
    assert (node.model_of(gpu), gpu.state, gpu.load) == ("H100", "unknown", None)


def test_a_lost_card_among_good_rows_is_flagged_and_they_are_kept():
    lost = "Unable to determine the device handle for GPU0000:C1:00.0: Unknown Error"
    row = "{0}, GPU-{0}, NVIDIA L4, 1, 23034, 0, 0, 30, 9"
    info = parse_probe({"cards": "\n".join([row.format(0), lost, row.format(2), lost])})
    assert [bool(card.fault) for card in info.cards] == [False, True, False]


def test_a_driver_without_cards_has_none_and_a_missing_one_is_unknown():
    assert parse_probe({"cards": "No devices were found\nexit 6"}).cards == ()
    missing = parse_probe({"cards": "timeout: failed to run command\nexit 127"})
    assert (missing.cards, "PATH" in missing.fault) == (None, True)


def test_a_job_from_before_the_last_boot_has_failed():
    state = '{"name": "a"}\ncreated 100\ncontainer c\nstarted 101\nsupervised no'
    [job] = parse_probe({"host": "btime 200", JOB: state}).jobs
    assert (job.status, job.reason) == ("failed", "the machine restarted")
