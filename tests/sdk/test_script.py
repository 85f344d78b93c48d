"""The script is really run, as by an image that has only dash, only busybox, or bash too."""

import base64
import functools
import http.server
import json
import os
import shutil
import signal
import subprocess
import threading
from contextlib import contextmanager, suppress

import pytest

from gpufleet.errors import Rejected
from gpufleet.model import GitSource, Task
from gpufleet.sdk.script import MAX_SCRIPT_BYTES, job_command, job_environment
from gpufleet.secret import Secret
from tests.support.image import Image
from tests.support.requirements import missing
from tests.support.waiting import wait_for

AWKWARD = """it's "$(echo no)" `echo no` $HOME \\ * ; é"""


@pytest.fixture(params=["dash", "bash", "busybox"])
def image(request, tmp_path, home):
    return Image(request.param, tmp_path / "image", home)


def git(folder, *arguments):
    command = [
        "git",
        "-C",
        folder,
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@example.invalid",
        *arguments,
    ]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


@pytest.fixture
def repository(tmp_path):
    """Each commit writes its own name into the file `version`."""
    if not shutil.which("git"):
        missing("git")
    folder = tmp_path / "it's a repository"
    folder.mkdir()
    git(folder, "init", "-b", "trunk")
    for version, then in [
        ("commit", ["status"]),
        ("tag", ["tag", "v1"]),
        ("branch", ["branch", "feature/x"]),
        ("review", ["update-ref", "refs/pull/7/head", "HEAD"]),
        ("default", ["update-server-info"]),
    ]:
        (folder / "version").write_text(version)
        git(folder, "add", "version")
        git(folder, "commit", "-m", version)
        git(folder, *then)
    return folder


def test_a_plain_command_stays_the_tasks_own_arguments():
    assert job_command(Task(name="t", command=("python", AWKWARD))) == ["python", AWKWARD]


def test_a_task_that_runs_nothing_has_no_command():
    assert job_command(Task(name="t", image="nginx")) == []


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"run": "x" * MAX_SCRIPT_BYTES}, "longer than"),
        ({"run": "a\0b"}, "NUL"),
        ({"run": "true", "workdir": GitSource(url="u", ref="--force")}, "not a branch"),
    ],
)
def test_what_could_not_be_started_is_refused_beforehand(fields, cause):
    with pytest.raises(Rejected, match=cause):
        job_command(Task(name="t", **fields))


def test_the_environment_has_skypilots_and_torchruns_variables_but_no_secret():
    task = Task(name="t", gpus=0.5, env={"MASTER_PORT": "7", "KEY": "x"}, secrets={"KEY": Secret("hunter22")})
    env = job_environment(task, launch_id="0123456789ab", provider="prod", region="eu")
    assert env["SKYPILOT_NUM_GPUS_PER_NODE"] == env["PET_NPROC_PER_NODE"] == env["SKYPILOT_NUM_NODES"] == "1"
    assert (env["SKYPILOT_NODE_RANK"], env["SKYPILOT_NODE_IPS"], env["MASTER_PORT"]) == (
        "0",
        "127.0.0.1",
        "7",
    )
    assert json.loads(env["SKYPILOT_CLUSTER_INFO"])["region"] == "eu"
    assert "KEY" not in env


def test_torchrun_is_given_the_tasks_own_port():
    task = Task(name="t", env={"MASTER_PORT": "7"})
    assert (
        job_environment(task, launch_id="0123456789ab", provider="prod", region=None)["PET_MASTER_PORT"]
        == "7"
    )


def test_setup_and_run_share_files_but_not_exports_and_go_on_after_an_error(image, home):
    result = image.run(setup="export A=1; false\necho kept > file", run='false\necho "$PWD" "[$A]"; cat file')
    assert (result.returncode, result.stdout, result.stderr) == (0, f"{home}/sky_workdir []\nkept\n", "")


def test_scripts_run_under_bash_where_there_is_one_and_read_its_startup_file(image, home):
    (home / ".bashrc").write_text("GREETING=hello")
    result = image.run(run='echo "${BASH_VERSION:+bash}" $GREETING')
    assert result.stdout.strip() == ("bash hello" if image.shell == "bash" else "")


@pytest.mark.parametrize(
    "guard",
    [
        "case $- in\n    *i*) ;;\n      *) return;;\nesac",
        '[ -z "$PS1" ] && return',
        "[[ $- != *i* ]] && return",
    ],
)
def test_run_sees_what_setup_appends_below_the_line_that_ends_a_bashrc(tmp_path, home, guard):
    image = Image("bash", tmp_path / "image", home)
    (home / ".bashrc").write_text(f"{guard}\n")
    setup = "echo 'tool() { echo found; }' >>~/.bashrc"
    assert image.run(setup=setup, run="tool").stdout == "found\n"


def test_a_bashrc_neither_ends_the_job_nor_changes_its_folder_cards_or_variables(tmp_path, home):
    image = Image("bash", tmp_path / "image", home)
    changes = "set -e; cd /; false; trap 'echo bye' EXIT; export PYTHONPATH=$PYTHONPATH:more"
    changes += " CUDA_VISIBLE_DEVICES=7 HIP_VISIBLE_DEVICES=7 RATE=1"
    (home / ".bashrc").write_text(f'[ -z "$PS1" ] && return\n{changes}\nexec sh\nexit\n')
    env = {"CUDA_VISIBLE_DEVICES": "2", "RATE": AWKWARD, "PYTHONPATH": "own"}
    result = image.run(
        env=env,
        run='false; echo "$(pwd -P) $CUDA_VISIBLE_DEVICES$HIP_VISIBLE_DEVICES $RATE $PYTHONPATH"; exit 3',
    )
    assert (result.returncode, result.stdout) == (3, f"{home}/sky_workdir 2 {AWKWARD} own:more\n")


def test_conda_activate_works_under_bash(tmp_path, home):
    image = Image("bash", tmp_path / "image", home)
    image.add_script("conda", f"echo {tmp_path}")
    (tmp_path / "etc/profile.d").mkdir(parents=True)
    (tmp_path / "etc/profile.d/conda.sh").write_text("conda() { ACTIVE=$2; }")
    assert image.run(run="conda activate ml; echo $ACTIVE").stdout == "ml\n"


def test_the_script_overwrites_no_variable_of_the_task(image, repository):
    env = dict.fromkeys(("url", "ref", "shell", "status", "child"), "mine")
    image.add("git")
    run = "echo $url $ref $shell $status $child"
    result = image.run(env=env, workdir=GitSource(url=str(repository)), setup="true", run=run)
    assert result.stdout.split() == list(env.values())


def test_the_exit_code_of_run_is_the_jobs(image):
    assert image.run(run="exit 42").returncode == 42


def test_a_failed_setup_fails_the_job(image):
    result = image.run(setup="exit 7", run="echo ran")
    assert (result.returncode, result.stdout) == (7, "")
    assert "setup failed with exit code 7" in result.stderr


def test_a_command_after_setup_is_still_not_shell_text(image):
    assert image.run(setup="true", command=("printf", "%s|", AWKWARD, "")).stdout == f"{AWKWARD}||"


def test_the_workdir_and_mounts_arrive_where_the_task_says(image, tmp_path, home):
    code, data, note = tmp_path / "code", tmp_path / "data", tmp_path / "note"
    for file in (code / "train.sh", data / "deep" / "rows", note):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"#!/bin/sh\necho {file.name}")
        file.chmod(0o755)
    (code / "link").symlink_to("train.sh")
    mounts = {"~/data": data, f"{tmp_path}/new/{AWKWARD}": note, "-inputs/": note, "~": data}

    result = image.run(workdir=code, file_mounts=mounts, run="./link; ./-inputs/note; ls -A")

    assert result.stdout.split() == ["train.sh", "note", "-inputs", "link", "train.sh"], result.stderr
    assert (home / "sky_workdir/link").is_symlink()
    for arrived in (home / "data/deep/rows", home / "deep/rows", tmp_path / "new" / AWKWARD):
        assert os.access(arrived, os.X_OK)


def test_a_mount_that_cannot_be_written_fails_the_job(image, tmp_path):
    (tmp_path / "file").touch()
    result = image.run(file_mounts={f"{tmp_path}/file/below": tmp_path / "file"}, run="echo ran")
    assert (result.returncode, result.stdout) == (1, "")
    assert "cannot write the file mount" in result.stderr


def test_a_job_does_not_run_without_its_files(image, home):
    result = image.run({"GPUFLEET_BUNDLE": str(home / "absent")}, workdir=home, run="echo ran")
    assert (result.returncode, result.stdout) == (1, "")
    assert "did not arrive" in result.stderr


def test_the_workdir_can_be_chosen_and_needs_no_home(image, tmp_path):
    assert image.run({"GPUFLEET_WORKDIR": f"{tmp_path}/a b"}, run="pwd").stdout == f"{tmp_path}/a b\n"
    assert image.run({"HOME": "/dev/null"}, run="pwd").stdout.startswith(str(image.folder))


@pytest.mark.parametrize("version", ["default", "branch", "tag", "commit", "review"])
def test_a_git_workdir_is_cloned_at_its_ref(image, repository, version):
    first = git(repository, "rev-list", "--max-parents=0", "--abbrev-commit", "HEAD")
    ref = {"branch": "feature/x", "tag": "v1", "commit": first, "review": "pull/7/head"}.get(version)
    image.add("git")
    result = image.run(workdir=GitSource(url=str(repository), ref=ref), run="cat version")
    assert result.stdout == version, result.stderr


def test_git_is_installed_in_a_container_and_never_on_a_machine(image, repository):
    link = f"{shutil.which('ln')} -s {shutil.which('git')} {image.folder}/bin/git"
    image.add_script("apt-get", f'[ "$1" = update ] || {link}')
    task = {"workdir": GitSource(url=str(repository)), "run": "echo ran"}
    assert "there is no git here" in image.run(**task).stderr
    assert image.run(image="ubuntu", **task).stdout == "ran\n"


def test_git_failures_name_their_cause(image, repository, tmp_path):
    def failure(url, ref=None):
        result = image.run(workdir=GitSource(url=str(url), ref=ref), run="echo ran")
        assert (result.returncode, result.stdout) == (1, "")
        return result.stderr

    assert "there is no git here" in failure(repository)
    image.add("git")
    assert "cannot clone" in failure(tmp_path / "absent")
    assert f"has no ref {AWKWARD}" in failure(repository, AWKWARD)


@contextmanager
def private_server(repository):
    """Serves the repository to the token `t0ken` alone, and yields its URL."""

    class Private(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            if self.headers["Authorization"] == f"Basic {base64.b64encode(b'x-access-token:t0ken').decode()}":
                return super().do_GET()
            self.send_response(401)
            self.send_header("WWW-Authenticate", "Basic")
            return self.end_headers()

    handler = functools.partial(Private, directory=repository / ".git")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/"
        finally:
            server.shutdown()


def test_a_private_repository_is_cloned_with_the_secret_git_token_which_git_does_not_store(
    image, repository, home
):
    image.add("git")
    (home / ".gitconfig").write_text("[credential]\nhelper = store\n")
    with private_server(repository) as url:
        without = image.run(workdir=GitSource(url=url), run="cat version")
        with_token = image.run({"GIT_TOKEN": "t0ken"}, workdir=GitSource(url=url), run="cat version")
    assert (without.returncode, with_token.stdout) == (1, "default")
    assert not (home / ".git-credentials").exists()


@pytest.mark.parametrize("same_server", [True, False])
def test_the_git_token_opens_submodules_only_on_the_workdirs_own_server(
    repository, tmp_path, home, same_server
):
    image = Image("dash", tmp_path / "image", home)
    for program in ("git", "basename", "uname"):  # `git submodule` is a script.
        image.add(program)
    with private_server(repository) as url, private_server(repository) as other:
        (repository / ".gitmodules").write_text(
            f'[submodule "part"]\npath = part\nurl = {url if same_server else other}\n'
        )
        git(repository, "add", ".gitmodules")
        git(
            repository,
            "update-index",
            "--add",
            "--cacheinfo",
            f"160000,{git(repository, 'rev-parse', 'v1')},part",
        )
        git(repository, "commit", "-m", "submodule")
        git(repository, "update-server-info")
        result = image.run({"GIT_TOKEN": "t0ken"}, workdir=GitSource(url=url), run="cat part/version")
    assert result.stdout == ("tag" if same_server else ""), result.stderr
    assert same_server or "cannot clone the submodules" in result.stderr


@pytest.mark.parametrize("phase", ["setup", "run"])
def test_a_signal_reaches_the_program_which_gets_time_to_save(image, home, phase):
    image.add_script(
        "train", "trap 'sleep 0.2; echo saved; exit 9' TERM; : > ~/up; while :; do sleep 0.1; done"
    )
    process = image.start(Task(name="t", **{"run": "echo ran", phase: "train\necho went on"}))
    try:
        wait_for((home / "up").exists)
        process.terminate()
        assert process.communicate()[0] == "saved\n"
        assert process.returncode == 9
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


@pytest.mark.slow
def test_peers_become_addresses_once_dns_knows_them(image):
    image.add_script("getent", '[ -f ~/asked ] || { : > ~/asked; exit 2; }; echo "10.0.0.${2#rank-}  $2"')
    variables = {"SKYPILOT_NODE_IPS": "rank-0\nrank-1", "GPUFLEET_PEER_LINGER_SECONDS": "0"}
    result = image.run(variables, nodes=2, run='echo "$SKYPILOT_NODE_IPS"')
    assert (result.returncode, result.stdout) == (0, "10.0.0.0\n10.0.0.1\n")
    assert "waiting for node rank-0" in result.stderr


def test_each_node_gets_its_rank_and_its_peers_addresses_without_dns(image):
    image.add_script("getent", "exit 2")
    peers = ["10.0.0.7", "fd00::8"]
    env = job_environment(
        Task(name="t", nodes=2), launch_id="0123456789ab", provider="aws", region=None, rank=1, peers=peers
    )
    result = image.run(env, nodes=2, run="echo $NODE_RANK of $PET_NNODES $MASTER_ADDR $SKYPILOT_NODE_IPS")
    assert (result.returncode, result.stdout) == (0, "1 of 2 10.0.0.7 10.0.0.7 fd00::8\n")


def test_a_peer_that_never_appears_fails_the_job(image):
    image.add_script("getent", "exit 2")
    result = image.run(
        {"SKYPILOT_NODE_IPS": "rank-0", "GPUFLEET_PEER_WAIT_SECONDS": "0"}, nodes=2, run="echo ran"
    )
    assert (result.returncode, result.stdout) == (1, "")
    assert "node rank-0 did not appear" in result.stderr
