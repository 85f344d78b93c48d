from hypothesis import given, settings
from hypothesis import strategies as st

from gpufleet.model import Node
from gpufleet.sdk.ssh import records
from gpufleet.sdk.ssh.probe import read_report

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
    report = read_report(sections)
    gpus = records.gpus_of(report, NODE, records.jobs_of(report, NODE))
    assert len({gpu.index for gpu in gpus}) == len(report.cards or ())
    assert report.cards is not None or report.fault


@settings(derandomize=True, deadline=None, suppress_health_check=["too_slow"])
@given(st.lists(st.tuples(READING, READING), min_size=1, max_size=16), st.booleans())
def test_every_card_is_counted_and_a_blank_is_never_zero_or_free(readings, processes_known):
    rows = [
        f"{i}, GPU-{i}, NVIDIA L4, 1, 23034, {used}, {load}, 30, 9" for i, (used, load) in enumerate(readings)
    ]
    report = read_report({"cards": "\n".join(rows), "apps": "exit 0" if processes_known else "exit 4"})
    for gpu, (used, load) in zip(records.gpus_of(report, NODE, ()), readings, strict=True):
        assert gpu.load == (load if isinstance(load, int) else None)
        assert gpu.state == ("free" if processes_known and isinstance(used, int) else "unknown")


def test_a_short_row_is_still_a_card():
    row = "0, NVIDIA H100, [N/A], [Insufficient Permissions], [Not Supported]"
    report = read_report({"cards": row, "apps": "exit 0"})
    [gpu] = records.gpus_of(report, NODE, ())
    assert (gpu.model, gpu.state, gpu.load) == ("H100", "unknown", None)


def test_a_lost_card_among_good_rows_is_flagged_and_they_are_kept():
    lost = "Unable to determine the device handle for GPU0000:C1:00.0: Unknown Error"
    row = "{0}, GPU-{0}, NVIDIA L4, 1, 23034, 0, 0, 30, 9"
    report = read_report({"cards": "\n".join([row.format(0), lost, row.format(2), lost])})
    assert [bool(card.fault) for card in report.cards] == [False, True, False]


def test_a_driver_without_cards_has_none_and_a_missing_one_is_unknown():
    assert read_report({"cards": "No devices were found\nexit 6"}).cards == ()
    missing = read_report({"cards": "timeout: failed to run command\nexit 127"})
    assert (missing.cards, "PATH" in missing.fault) == (None, True)


def test_a_job_from_before_the_last_boot_has_failed():
    state = '{"name": "a"}\ncreated 100\ncontainer c\nstarted 101\nsupervised no'
    [job] = read_report({"host": "btime 200", JOB: state}).jobs
    assert (job.status, job.reason) == ("failed", "the machine restarted")
