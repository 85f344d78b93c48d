import pytest

from gpufleet.providers.slurm import SlurmSettings, notation
from gpufleet.providers.slurm.ended import _logs_in, from_sacct, script
from gpufleet.providers.slurm.gres import request_of
from gpufleet.providers.slurm.jobs import ending_of
from gpufleet.providers.slurm.logs import log_path
from gpufleet.providers.slurm.records import JobRecord, read_allocations


@pytest.mark.parametrize(
    ("text", "hosts"),
    [
        ("r[1-2]n[09-10],x7", "r1n09 r1n10 r2n09 r2n10 x7"),
        ("g[9-10]-ib", "g9-ib g10-ib"),
        ("a[001,003-004],b", "a001 a003 a004 b"),
        ("None assigned", ""),
        ("(null)", ""),
    ],
)
def test_host_lists(text, hosts):
    assert notation.hosts(text) == tuple(hosts.split())


def test_a_vast_host_list_is_cut_short():
    assert len(notation.hosts("n[1-999999999]x[1-999999999]")) == notation.MOST_IN_A_LIST


@pytest.mark.parametrize(
    ("text", "tasks"), [("3-21:3%2", (7, 3, 2)), ("5", (1, 5, None)), ("1,4-6,9%10", (5, 1, 10))]
)
def test_task_lists(text, tasks):
    assert notation.tasks(text) == tasks


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("5:00", 300), ("1-02:00:00", 26 * 3600), ("04:00:00", 14_400), ("UNLIMITED", None), ("NOT_SET", None)],
)
def test_durations(text, seconds):
    assert notation.seconds(text) == seconds


@pytest.mark.parametrize(("text", "code"), [("768", 3), ("3:0", 3), ("0", 0), ("0:9", 137), ("15", 143)])
def test_exit_codes(text, code):
    assert notation.exit_code(text) == code


@pytest.mark.parametrize(
    ("fields", "gpus", "type"),
    [
        (("cpu=8,gres/gpu=6,gres/gpu:l4=6,gres/gpumem=9G", "N/A", "N/A", "N/A", "1", "1"), 6, "l4"),
        (("cpu=3", "gres/gpu:l4", "N/A", "N/A", "3", "3"), 3, "l4"),
        (("cpu=2", "gpu:h100:2", "N/A", "N/A", "2", "2"), 4, "h100"),
        (("cpu=1", "N/A", "gres:gpu:3", "N/A", "1", "1"), 3, None),
        (("cpu=8", "N/A", "N/A", "cpu=4,gres/gpu=1", "1", "2"), 2, None),
        (("cpu=8", "N/A", "N/A", "gres/gpu:a40=2", "1", "2"), 4, "a40"),
        (("cpu=2", "gres/gpu:a:1,gres/gpu:b:2,gres/nic:1", "N/A", "N/A", "2-4", "2"), 6, None),
        (("cpu=32,gres/gpu=8", "gres:gpu:1", "N/A", "N/A", "1", "1"), 8, None),  # exclusive
        (("cpu=1,gres/gpu:l4=2", "", "", "", "1", ""), 2, "l4"),
        (("cpu=1,gres/gpumem=9G,gres/gpuutil=50", "N/A", "N/A", "N/A", "1", "1"), 0, None),
    ],
)
def test_what_a_job_asks_for(fields, gpus, type):
    request = request_of(*fields)
    assert (request.total, request.type) == (gpus, type)


@pytest.mark.parametrize(
    ("pattern", "tasks", "path"),
    [
        ("%x-%A_%3a.log", "5", "/work/fit-70_005.log"),
        ("", "5", "/work/slurm-70_5.out"),
        ("/work/slurm-74.out", "5", "/work/slurm-70_5.out"),
        ("", "N/A", "/work/slurm-74.out"),
        ("/logs/%u/%N.%4j.100%%", "N/A", "/logs/ana/n09.0074.100%"),
        ("a\\%j", "N/A", "/work/a%j"),
    ],
)
def test_the_names_of_logs(pattern, tasks, path):
    fields = {"user": "ana", "name": "fit", "work_dir": "/work", "node_list": "n[09-10]"}
    assert log_path(JobRecord("74", "70", tasks, stdout=pattern, **fields)) == path


def test_a_cancelled_job_in_the_accounts_names_who_did_it_and_may_have_no_end():
    blank = "User Account QOS Partition NodeList NNodes AllocTRES Start Timelimit ExitCode JobName"
    row = dict.fromkeys(blank.split(), "") | {"JobID": "9_2", "JobIDRaw": "12"}
    record = from_sacct(row | {"State": "CANCELLED by 4107", "End": "Unknown"})
    assert (record.status, ending_of(record), record.key) == ("failed", "cancelled by uid 4107", "9")
    assert notation.moment(record.ends) is None


@pytest.mark.parametrize(
    ("line", "logs"),
    [
        ("sbatch -J a -o out.%j --error err train.sh", ("out.%j", "err")),
        ("sbatch --exclusive --output=x -ey -H train.sh", ("x", "y")),
        ("sbatch --parsable train.sh --output model.pt -e 3", ("", "")),
        ("sbatch -p gpu --wrap python x.py -o ckpt.pt", ("", "")),
    ],
)
def test_logs_are_named_only_by_the_options_of_sbatch_itself(line, logs):
    assert _logs_in(line) == logs


@pytest.mark.parametrize(("name", "is_id"), [("2024_sweep", False), ("2024_7", True), ("9+1", True)])
def test_a_name_may_start_like_an_id(name, is_id):
    assert ("job_name=''" in script("<m>", SlurmSettings(), name)) == is_id


def test_an_allocation_that_a_jobs_name_repeats_is_not_believed():
    text = (
        "JobId=1\n Nodes=a CPU_IDs=0 Mem=1 GRES=gpu:1(IDX:0)\n"
        "JobId=2\n Nodes=b CPU_IDs=0 Mem=1 GRES=gpu:1(IDX:0)\n"
        "JobId=3\nJobId=1\n Nodes=a CPU_IDs=0 Mem=1 GRES=gpu:1(IDX:7)\n"
    )
    assert list(read_allocations(text)) == ["2"]
