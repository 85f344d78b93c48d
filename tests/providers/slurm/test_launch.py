"""Launching on a real Slurm."""

import json
import os
import re

import pytest

from gpufleet.providers.slurm.launch import submit
from gpufleet.sdk import ProviderError
from tests.support.command import write_config
from tests.support.slurm import jobs_by_name, on_login_node
from tests.support.waiting import wait_for

SECRET = "hunter2-'$HOME\"\nline"
TWO_NODES = """\
name: train
num_nodes: 2
resources: {accelerators: "H100:2", cpus: 2, memory: 3, labels: {team: vision}}
workdir: .
envs: {EPOCHS: "3 or so"}
secrets: {TOKEN: null}
setup: echo "$NODE_RANK" >>prepared
run: |
  echo "rank $PET_NODE_RANK of $PET_NNODES, master $MASTER_ADDR:$MASTER_PORT, on $(hostname)"
  echo "$(cat data.txt prepared | xargs), $EPOCHS, $(printf %s "$TOKEN" | cksum), gpus $CUDA_VISIBLE_DEVICES"
  echo $SKYPILOT_NODE_IPS "[$OTHER_KEY]"
"""


def queue(slurm):
    return slurm.run("squeue -h -t all -o '%j %T'").splitlines()


def launch(run, *flags, command="sleep 600", expect=0):
    return run("launch", "--name", "train", "--yes", *flags, "--", "sh", "-c", command, expect=expect)


def outlook(run, *flags):
    found = run("launch", *flags, "--dry-run", "--format", "json", "--", "true").json
    return found["candidates"][0]["outlook"]


@pytest.mark.parametrize("way", ["ssh", "local"])
def test_two_nodes_with_a_workdir_and_a_secret(way, slurm_with_accounts, run, monkeypatch):
    slurm = slurm_with_accounts
    project = slurm.home("ana")
    (project / "task.yaml").write_text(TWO_NODES.replace("workdir: .", f"workdir: {project}/code"))
    (project / "code").mkdir()
    (project / "code/data.txt").write_text("data\n")
    slurm.install("sbatch", 'env >"$HOME/sbatch-env"; exec /usr/bin/sbatch "$@"')
    arguments = (
        "launch",
        project / "task.yaml",
        "--provider",
        "hpc" if way == "ssh" else "slurm",
        "-y",
        "--follow",
    )
    if way == "ssh":
        monkeypatch.setenv("TOKEN", SECRET)
        ran = run(*arguments)
    else:
        ran = on_login_node(
            slurm, "ana", *arguments, TOKEN=SECRET, OTHER_KEY="key-of-a-cloud", SBATCH_PARTITION="staff"
        )

    digest = slurm.run(f"printf %s {json.dumps(SECRET.encode().hex())} | busybox xxd -r -p | cksum")
    port = re.search(r"master h100-1:(\d+)", ran.out)[1]
    for rank in (0, 1):
        assert f"[rank {rank}] rank {rank} of 2, master h100-1:{port}, on h100-{rank + 1}\n" in ran.out
        assert f"[rank {rank}] data {rank}, 3 or so, {digest}, gpus 0,1\n" in ran.out
        assert f"[rank {rank}] 127.0.0.11 127.0.0.12 []\n" in ran.out
    assert "train succeeded" in ran.err
    assert "cpu=4,mem=6G" in slurm.run("squeue -h -t all -O tres-alloc:")
    public = slurm.run("scontrol show job; sacct -a -P -o ALL", "ben")
    assert "team=vision" in public
    assert not re.search("hunter2|3 or so", public)
    assert not slurm.attempt(
        f"grep -rlE 'hunter2|key-of-a-cloud' {project}/gpufleet-jobs {slurm.folder}/state"
    ).stdout


def test_the_first_failure_of_a_rank_is_the_jobs_exit_code(slurm, run):
    command = '[ "$NODE_RANK" = 0 ] && sleep 600; exit 7'
    assert (
        "exit code 7"
        in launch(run, "--gpus", "H100", "--nodes", "2", "--follow", command=command, expect=7).err
    )


def test_a_task_on_two_nodes_can_start_steps_of_its_own(slurm, run):
    if slurm.version < (21, 8):
        pytest.skip("steps share GPUs from Slurm 21.08")
    command = '[ "$NODE_RANK" != 0 ] || srun hostname'
    assert "h100-2" in launch(run, "--gpus", "H100", "--nodes", "2", "--follow", command=command).out


@pytest.mark.parametrize("is_cancelled", [False, True])
def test_a_secret_waits_in_a_private_file_which_a_teardown_deletes(is_cancelled, slurm, run, monkeypatch):
    slurm.submit("--gres=gpu:a100:4", user="ben", until="RUNNING")
    monkeypatch.setenv("TOKEN", "hunter2")
    assert "will queue" in launch(run, "--gpus", "A100", "--secret", "TOKEN").err
    (path,) = slurm.home("ana").glob("gpufleet-jobs/lab/*/variables")
    assert (path.stat().st_mode & 0o777, path.parent.stat().st_mode & 0o777) == (0o600, 0o700)
    if is_cancelled:
        slurm.run("scancel --name=train")
    run("down", "train", "--yes")
    assert not path.exists()
    assert "train" not in jobs_by_name(run)


def test_the_next_launch_deletes_the_secrets_of_a_job_that_scancel_ended(slurm, run, home):
    slurm.submit("--gres=gpu:a100:4", user="ben", until="RUNNING")
    for name in ("waits", "cancelled"):
        run("launch", "--name", name, "--gpus", "A100", "--yes", "--", "true")
    for path in slurm.home("ana").glob("gpufleet-jobs/lab/*/variables"):
        os.utime(path, (0, 0))
    slurm.run("scancel --name=cancelled")
    slurm.install("squeue", 'exec /usr/bin/squeue "$@" -t pending,running')  # as after MinJobAge
    slurm.run("ln -s gpufleet-jobs link", "ana")
    write_config(home, {"hpc": {"type": "slurm", "host": "ana", "job_folder": "~/link"}})
    launch(run, "--gpus", "A100")
    assert len(list(slurm.home("ana").glob("gpufleet-jobs/lab/*/variables"))) == 2


@pytest.mark.parametrize(
    "sbatch",
    [
        '/usr/bin/sbatch "$@" >/dev/null; echo "sbatch: error: Socket timed out on send/recv" >&2; exit 1',
        '/usr/bin/sbatch "$@" >/dev/null; echo "sbatch: error: a plugin has failed" >&2; exit 1',
        'cat >script; (sleep 2; /usr/bin/sbatch "$@" script) >/dev/null 2>&1 & kill -KILL $$',
        'echo "Your quota: 90%"; /usr/bin/sbatch "$@"; pkill -KILL -u ana sshd',
    ],
    ids=["timed out", "refused untruly", "arrives late", "connection lost"],
)
def test_a_launch_without_a_clear_answer_is_found_and_not_repeated(sbatch, slurm, run, tmp_path):
    slurm.install("sbatch", sbatch)
    (tmp_path / "task.yaml").write_text(f"workdir: {tmp_path}/code")
    (tmp_path / "code").mkdir()
    (tmp_path / "code/data").write_text("arrived")
    assert launch(run, tmp_path / "task.yaml", "--follow", command="cat data").out.endswith("\narrived\n")
    assert queue(slurm) == ["train COMPLETED"]


def test_a_controller_that_really_stalls_gets_one_job(slurm, run):
    """It is stopped for longer than MessageTimeout, with the request in its socket."""
    slurm.configure("MessageTimeout=2")
    home, pid = slurm.home("ana"), "$(cat /run/slurmctld.pid)"
    until = f'until_there() {{ until [ -e "{home}/$1" ]; do sleep 0.05; done; }}; '
    send = '/usr/bin/sbatch "$@" 2>~/said; cat ~/said >&2'
    slurm.install("sbatch", f"{until}touch ~/asked; until_there stopped; {send}; touch ~/answered; exit 1")
    stall = (
        f"until_there asked; kill -STOP {pid}; touch {home}/stopped; until_there answered; kill -CONT {pid}"
    )
    slurm.run(f"setsid -f sh -c '{until}{stall}' >/dev/null 2>&1")
    launch(run)
    assert "timed out" in (slurm.home("ana") / "said").read_text()
    assert len(queue(slurm)) == 1


def test_a_refusal_names_its_cause_and_leaves_nothing(slurm, run, tmp_path):
    (tmp_path / "task.yaml").write_text("config: {slurm: {options: [--licenses=matlab]}}")
    assert (
        "Slurm refuses: Batch job submission failed: Invalid license"
        in launch(run, tmp_path / "task.yaml", expect=1).err
    )
    assert not queue(slurm)
    assert not list(slurm.home("ana").glob("gpufleet-jobs/lab/*"))
    assert not run("--once", "--view", "problems", "--format", "json").json["problems"]


def test_a_job_whose_files_do_not_arrive_is_cancelled(slurm, run, tmp_path, monkeypatch):
    def fail(*_):
        raise ProviderError("The disk is full")

    monkeypatch.setattr(submit, "upload", fail)
    (tmp_path / "task.yaml").write_text(f"workdir: {tmp_path}")
    assert "The disk is full. It was cancelled" in launch(run, tmp_path / "task.yaml", expect=1).err
    assert queue(slurm) == ["train CANCELLED"]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--queue", "debug"), "it has no partition debug. It has main, short, staff"),
        (("--gpus", "V100"), "partition staff is only for the group ben"),
        (("--queue", "short", "--lease", "5h"), "partition short allows 4h"),
        (("--gpus", "H100", "--nodes", "3"), "fewer than 3 nodes with 1 H100"),
        (("--cpus", "64"), "no node with 64 CPUs"),
        (("--image", "ubuntu"), "neither pyxis nor apptainer"),
        (("--volume", "data:/data"), "no volume named data"),
    ],
)
def test_what_could_never_start_is_not_sent(flags, words, slurm, run):
    assert words in launch(run, *flags, expect=None).err
    assert not queue(slurm)


@pytest.mark.parametrize(
    ("section", "words"),
    [
        ("{qoss: low}", "unknown field `qoss`"),
        ("{options: [--wrap=x]}", "gpufleet sets --wrap itself"),
        ("{options: [script.sh]}", "is not an option"),
    ],
)
def test_a_bad_section_of_a_task(section, words, recorded_slurm, run, tmp_path):
    recorded_slurm.show([{}])
    (tmp_path / "task.yaml").write_text(f"config: {{slurm: {section}}}")
    assert words in launch(run, tmp_path / "task.yaml", expect=None).err


def test_a_model_that_only_a_feature_names_is_asked_for_by_it(slurm, run, home):
    write_config(home, {"hpc": {"type": "slurm", "host": "ben"}})
    assert "2x V100 on hpc (staff)" in launch(run, "--gpus", "V100:2").err
    assert slurm.run("squeue -h -o '%f %P'") == "v100 staff"


def test_your_reservation_is_used_only_when_there_is_no_other_room(slurm, run):
    slurm.run(
        "scontrol create reservation ReservationName=paper StartTime=now Duration=180 Users=ana Nodes=h100-2"
    )
    for name in ("first", "second"):
        run("launch", "--name", name, "--gpus", "H100:8", "--yes", "--", "sleep", "600")
    placed = ["first h100-1 (null)", "second h100-2 paper"]
    wait_for(lambda: sorted(slurm.run("squeue -h -o '%j %N %v'").splitlines()) == placed)


def test_only_a_job_that_ends_before_maintenance_fits(slurm, run):
    slurm.run(
        "scontrol create reservation StartTime=now+30minutes Duration=60 Users=root Flags=MAINT Nodes=ALL"
    )
    assert [outlook(run, "--gpus", "H100", "--lease", it) for it in ("10m", "1h")] == ["now", "queue"]


def test_cards_that_are_kept_for_a_waiting_job_are_not_promised(slurm, run):
    slurm.submit("--gres=gpu:a100:2 -t 30", user="ben", until="RUNNING")
    waiting = slurm.submit("--gres=gpu:a100:4", user="ben", until="Resources")
    wait_for(lambda: slurm.run(f"squeue -h -j {waiting} -o %Y") == "a100-1")
    assert [outlook(run, "--gpus", "A100", "--lease", it) for it in ("10m", "1h")] == ["now", "maybe"]
