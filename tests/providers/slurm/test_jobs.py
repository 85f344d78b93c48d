"""Logs, ways in, and changes to jobs and nodes, on a real Slurm."""

import hashlib
import os
import socket
import subprocess
import threading

import pytest

from gpufleet.sdk import LogOptions, ProviderError
from tests.support.command import COMMAND, gpufleet, write_config
from tests.support.slurm import Listed, jobs_by_name, soon
from tests.support.waiting import wait_for


def as_user(home, user):
    write_config(home, {"hpc": {"type": "slurm", "host": user}})


def forget_ended_jobs(slurm):
    """As Slurm does after MinJobAge."""
    slurm.install("squeue", 'exec /usr/bin/squeue "$@" -t pending,running,completing')


def test_the_logs_of_jobs_that_gpufleet_did_not_launch(slurm, run):
    slurm.run("mkdir logs", "ana")
    array = slurm.submit("-J fit --array=4-5 -o logs/%x-%A_%3a.log", 'echo "task $SLURM_ARRAY_TASK_ID"')
    plain = slurm.submit("-J plain --array=1", "echo default")
    job = slurm.submit("-J split -o %N.out -e %j.err", "seq 5; echo oops >&2; exit 3", until="FAILED")
    wait_for(lambda: not slurm.run("squeue -h"))
    assert sorted(run("logs", array).out.splitlines()) == ["[rank 4] task 4", "[rank 5] task 5"]
    assert run("logs", f"{array}_5").out == "task 5\n"
    assert run("logs", plain).out == "default\n"
    ran = run("logs", "split", "--tail", "2")
    assert (ran.out, ran.err) == ("4\n5\n", "split failed: exit code 3\n")
    assert run("logs", job, "--container", "stderr").out == "oops\n"
    slurm.run("rm *.out", "ana")
    assert "It was moved or deleted" in run("logs", "split", expect=1).err


def test_following_waits_for_the_start_outlasts_the_connection_and_ends_with_the_job(slurm, open_slurm):
    key = slurm.submit("-J slow --hold", "echo one; until [ -e go ]; do sleep 0.1; done; echo two")
    provider = open_slurm()
    job, received = Listed(provider).jobs["slow"], bytearray()
    chunks = provider.logs(job, job.replicas[0], LogOptions(follow=True), soon())
    reader = threading.Thread(target=lambda: [received.extend(it) for it in chunks])
    reader.start()
    slurm.run(f"scontrol release {key}")
    wait_for(lambda: Listed(provider) and received)
    slurm.run("pkill -KILL -u ana sshd; touch ../ana/go")
    slurm.await_job(key, "COMPLETED")
    Listed(provider)
    reader.join()
    assert received == b"one\ntwo\n"


def test_many_tasks_of_an_array_are_followed_on_one_connection(slurm, run):
    array = slurm.submit("--array=1-25%13", 'sleep 2; echo "task $SLURM_ARRAY_TASK_ID"')
    lines = run("logs", array, "--follow").out.splitlines()
    assert sorted(int(line.split()[-1]) for line in lines) == list(range(1, 26))


def test_without_accounts_a_job_is_found_after_slurm_has_forgotten_it(slurm, run):
    waits = "until [ -e ~/go ]; do sleep 0.1; done; echo last words; exit 4"
    slurm.submit("-J foreign --gres=gpu:1 -o elsewhere.txt", waits, until="RUNNING")
    run("launch", "--name", "ours", "--gpus", "H100", "--yes", "--", "sh", "-c", f"echo 1 >result; {waits}")
    slurm.run("touch go", "ana")
    wait_for(lambda: not slurm.run("squeue -h"))
    forget_ended_jobs(slurm)
    assert {name: job["exit_code"] for name, job in jobs_by_name(run).items()} == {"ours": 4}
    assert [run("logs", name).out for name in ("ours", "foreign")] == ["last words\n"] * 2
    run("wait", "ours", expect=4)
    assert "ended unseen" in run("wait", "foreign", expect=1).err
    assert "no node or job named" in run("logs", "never", expect=None).err


def test_with_accounts_a_job_that_was_never_seen_is_found_for_a_month(slurm_with_accounts, run, tmp_path):
    slurm = slurm_with_accounts
    slurm.run(
        "mkdir logs; printf '#!/bin/sh\\n#SBATCH -o logs/run-%%j.log\\necho by search\\n' >job.sh", "ana"
    )
    old = slurm.run("sbatch --parsable -J old --gres=gpu:1 job.sh", "ana")
    slurm.await_accounts(
        [old, slurm.submit("-J recent --gres=gpu:2 --output=named.txt", "echo by option; exit 5")]
    )
    shift = ", ".join(f"time_{it} = time_{it} - 864000" for it in ("submit", "eligible", "start", "end"))
    slurm.sql(f"update lab_job_table set {shift} where id_job = {old}")
    forget_ended_jobs(slurm)
    assert {name: (job["gpus"], job["exit_code"]) for name, job in jobs_by_name(run).items()} == {
        "recent": (2, 5)
    }
    if slurm.version >= (21, 8):
        assert run("logs", "recent").out == "by option\n"
    assert run("logs", "old").out == run("logs", old).out == "by search\n"
    run("cp", f"{old}:job.sh", tmp_path / "job.sh")
    assert "by search" in (tmp_path / "job.sh").read_text()
    run("wait", old)


def test_a_long_array_has_failed_if_a_task_did_days_ago(slurm_with_accounts, run):
    slurm = slurm_with_accounts
    array = slurm.submit("--array=0-1 --gres=gpu:1", "exit $((5 - 5 * SLURM_ARRAY_TASK_ID))")
    slurm.await_accounts([array, str(int(array) + 1)])
    early = ", ".join(f"time_{it} = time_{it} - 259200" for it in ("eligible", "start", "end"))
    slurm.sql(f"update lab_job_table set {early} where id_array_task = 0")
    slurm.sql("update lab_job_table set time_submit = time_submit - 259200")
    forget_ended_jobs(slurm)
    run("wait", array, expect=5)


def test_a_command_in_a_job_is_binary_safe_and_gives_its_own_exit_code_and_errors(slurm):
    slurm.submit("-J spread --gpus=3 -w h100-[1-2]", until="RUNNING")
    slurm.submit("-J het --gres=gpu:1 -w h100-1 : --gres=gpu:a100:2", until="RUNNING")
    data = os.urandom(2**20) + b"\r\n\x04\x03no line break"
    done = subprocess.run([*COMMAND, "ssh", "spread", "--", "cat"], input=data, capture_output=True)
    assert hashlib.sha256(done.stdout).digest() == hashlib.sha256(data).digest()
    ran = gpufleet(
        "ssh", "spread", "--rank", "1", "--", "test -t 1 || hostname; echo no >&2; exit 3", expect=3
    )
    assert (ran.out, ran.err) == ("h100-2\n", "no\n")
    gpus = "0,1" if slurm.version >= (21, 8) else ""
    assert gpufleet("ssh", "het", "--rank", "1", "--", "echo $(hostname) $SLURM_STEP_GPUS").out.split() == [
        "a100-1",
        *gpus.split(),
    ]


def test_a_shell_has_the_jobs_folder_and_variables(slurm, run, tmux):
    run("launch", "--name", "box", "--dev", "--gpus", "H100", "--env", "COLOUR=teal", "--yes")
    tmux.open(size=(200, 24))
    tmux.send([f"{' '.join(COMMAND)} ssh box; echo left with $?", "Enter"], "ana@h100-1")
    tmux.send(["echo $COLOUR in ${PWD##*/}; exit 9", "Enter"], "left with 9")
    assert "teal in work" in tmux.screen


def test_a_run_is_started_by_the_job_itself_since_slurm_kills_what_a_step_leaves(slurm, run):
    run("launch", "--name", "box", "--dev", "--gpus", "H100", "--yes")
    ancestors = "pid=$$; while [ $pid -gt 1 ]; do ps -o args= -p $pid; pid=$(ps -o ppid= -p $pid); done"
    assert ".batch]" in gpufleet("exec", "box", "--", "sh", "-c", ancestors).out


@pytest.mark.parametrize("relay", ["python3", "bash"])
def test_a_port_is_forwarded_through_a_step(relay, slurm, open_slurm):
    slurm.submit("-J server --gres=gpu:1", "exec busybox nc -ll -p 7777 -e cat", until="RUNNING")
    if relay == "bash":
        plain = slurm.home("ana") / "plain"
        slurm.run(
            f"mkdir {plain}; ln -s /usr/bin/* {plain}; rm -f {plain}/python3; echo PATH={plain} >.bashrc",
            "ana",
        )
    wait_for(lambda: ":7777" in slurm.run("ss -ltn"))
    provider = open_slurm()
    job, (ours, theirs) = Listed(provider).jobs["server"], socket.socketpair()
    with ours, theirs:
        carrier = threading.Thread(target=provider.forward, args=(job, None, 7777, theirs, soon()))
        carrier.start()
        ours.sendall(b"no line break\0\r")
        assert ours.recv(15, socket.MSG_WAITALL) == b"no line break\0\r"
        ours.shutdown(socket.SHUT_WR)
        carrier.join()
        with pytest.raises(ProviderError, match="Nothing answers on port 7778"):
            provider.forward(job, None, 7778, theirs, soon())


def test_outputs_and_files_outlast_the_job(slurm, run, tmp_path):
    output = f"model.bin:{tmp_path}/model.bin"
    run(
        "launch",
        "--name",
        "fit",
        "--output",
        output,
        "--yes",
        "-f",
        "--",
        "sh",
        "-c",
        "echo 1 >model.bin; echo 2 >more",
    )
    run("cp", "fit:more", tmp_path / "more")
    assert [(tmp_path / name).read_text() for name in ("model.bin", "more")] == ["1\n", "2\n"]
    assert "absent does not exist" in run("cp", "fit:absent", tmp_path / "absent", expect=1).err


def test_a_teardown_is_confirmed_only_once_slurm_has_let_go(slurm, run):
    slurm.submit("-J stubborn --gres=gpu:1", "trap '' TERM; sleep 600", until="RUNNING")
    slurm.submit("-J het --gres=gpu:1 : --gres=gpu:1", until="RUNNING")
    array = slurm.submit("-J sweep --array=1-9%2 --gres=gpu:1", until="JobArrayTaskLimit")
    slurm.submit("-J theirs --gres=gpu:1", user="ben", until="RUNNING")
    assert f"Use `gpufleet delete-replica {array}_1`" in run("down", f"{array}_1", "--yes", expect=1).err
    assert "takes whole jobs" in run("wait", f"{array}_1", expect=1).err
    for task in (7, 1):  # One waits, and one runs.
        run("delete-replica", f"{array}_{task}", "--yes")
    wait_for(lambda: slurm.run(f"squeue -h -j {array} -t running -o %K").split() in (["2", "3"], ["3", "2"]))
    assert "the whole array: 7 tasks" in run("down", "stubborn", "het", "sweep", "--yes").err
    assert slurm.run("squeue -h -o %j") == "theirs"
    assert list(jobs_by_name(run)) == ["theirs"]
    assert "already gone" in run("down", "stubborn", "--yes").err
    assert "Ask its owner, ben" in run("down", "theirs", "--yes", expect=1).err
    assert "belongs to ben" in run("ssh", "theirs", "--", "true", expect=1).err


def test_a_cancel_that_slurm_refuses_leaves_the_job_listed(slurm, run):
    job = slurm.submit("-J kept --gres=gpu:1", until="RUNNING")
    slurm.install(
        "scancel",
        'echo "scancel: error: Kill job error on job id $1: Access/permission denied" >&2; exit 210',
    )
    assert "permission denied" in run("down", "kept", "--yes", expect=1).err
    slurm.run(f"/usr/bin/scancel {job}")
    slurm.await_job(job, "CANCELLED")
    assert jobs_by_name(run)["kept"]["reason"] == "cancelled"


def test_hold_and_release(slurm, run):
    job = slurm.submit("-J later --gres=gpu:1 --begin=now+1hour")
    run("hold", "later", "--yes")
    slurm.await_job(job, "JobHeldUser")
    assert "already held" in run("hold", "later", "--yes").err
    run("release", job, "--yes")
    slurm.await_job(job, "BeginTime")


def test_a_lease_is_the_time_limit(slurm, run, home):
    def limit(name):
        return slurm.run(f"squeue -h -n {name} -o %l")

    run("launch", "--name", "train", "--gpus", "H100", "--lease", "90m", "--yes", "--", "sleep", "600")
    wait_for(lambda: jobs_by_name(run)["train"]["lease_expires_at"])
    assert limit("train") == "1:30:00"
    for duration in ("2h", "off"):
        assert "cannot be extended" in run("lease", "train", duration, "--yes", expect=1).err
    assert "That is final" in run("lease", "train", "20m", "--yes").err
    assert limit("train") in ("20:00", "21:00")
    slurm.submit("-J long -p short -t 9:00:00 --gres=gpu:1 --hold")
    assert "would never start" in run("lease", "long", "5h", "--yes", expect=1).err
    run("lease", "long", "4h", "--yes")
    assert limit("long") == "4:00:00"
    as_user(home, "root")
    run("lease", "train", "3h", "--yes")
    assert limit("train") in ("3:00:00", "3:01:00")


def test_only_an_administrator_drains_and_resumes(slurm, run, home):
    def state(node):
        return slurm.run(f"sinfo -h -N -p main -n {node} -o '%T %E'")

    slurm.submit("--gres=gpu:1 -w h100-1", until="RUNNING")
    assert "only Slurm's administrators" in run("drain", "h100-1", "--yes", expect=1).err
    as_user(home, "root")
    assert "h100-1 is draining" in run("drain", "h100-1", "--reason", "Xid 79 = 'bad'", "--yes").err
    assert "h100-2 is drained" in run("drain", "h100-2", "--wait", "--yes").err
    run("cordon", "h100-1", "--yes")
    assert state("h100-1") == "draining Xid 79 = 'bad'"
    run("uncordon", "h100-1", "--yes")
    run("resume", "h100-2", "--yes")
    assert [state(it).split()[0].rstrip("*") for it in ("h100-1", "h100-2")] == ["mixed", "idle"]
    assert "not drained" in run("uncordon", "h100-1", "--yes").err
