"""Images: in a real Apptainer, and through a stand-in for pyxis, which cannot be installed here."""

import tarfile

import pytest

from tests.lab.image import build_image
from tests.lab.tools import Unavailable, apptainer
from tests.support.command import gpufleet, write_config
from tests.support.requirements import missing

# It knows the options of pyxis's README, and refuses others as srun does.
PYXIS = """\
[ "$1" != --help ] || { /usr/bin/srun --help; echo '      --container-image=[REGISTRY#]IMAGE|PATH'; exit; }
for word do
  shift
  case $word in
    --container-image=* | --container-mounts=* | --container-workdir=* | --container-name=* | \\
      --container-writable | --container-readonly | --container-remap-root | --no-container-remap-root | \\
      --container-mount-home | --no-container-mount-home) echo "$word" >>"$HOME/pyxis" ;;
    *) set -- "$@" "$word" ;;
  esac
done
exec /usr/bin/srun "$@"
"""


@pytest.fixture
def image(slurm):
    """A folder with busybox alone, which Apptainer runs as it is."""
    try:
        program = apptainer()
    except Unavailable as needed:
        missing(needed)
    folder = slurm.home("ana") / "image"
    with (
        tarfile.open(build_image(slurm.home("ana"))) as outer,
        tarfile.open(fileobj=outer.extractfile("layer.tar")) as layer,
    ):
        layer.extractall(folder, filter="fully_trusted")
    (folder / "in-the-image").touch()
    slurm.run(f"chown -R ana {folder}")
    # A pull is the one thing that cannot be had here.
    pull = f'echo "$4 as $APPTAINER_DOCKER_USERNAME" >>"$HOME/pulls"; exec ln -s {folder} "$3"'
    slurm.install("apptainer", f'[ "$2" != pull ] || {{ {pull}; }}\nexec {program} "$@"')
    return folder


def test_two_nodes_in_apptainer(slurm, image, run, tmp_path, monkeypatch):
    slurm.run("mkdir data; echo shared >data/set", "ana")
    (tmp_path / "code").mkdir()
    (tmp_path / "code/own").write_text("uploaded\n")
    (tmp_path / "task.yaml").write_text(
        f"workdir: {tmp_path}/code\nnum_nodes: 2\n"
        "resources: {accelerators: H100, image_id: 'docker:lab.invalid/box:1'}\n"
        "envs:\n  SKYPILOT_DOCKER_USERNAME: puller\n  SKYPILOT_DOCKER_PASSWORD: sesame-123\n"
        "  SKYPILOT_DOCKER_SERVER: lab.invalid\n"
        "run: echo $NODE_RANK $(ls /in-the-image; cat own /data/set) ${#TOKEN} $CUDA_VISIBLE_DEVICES"
    )
    monkeypatch.setenv("TOKEN", "hunter2")
    volume = f"{slurm.home('ana')}/data:/data"
    log = run(
        "launch", tmp_path / "task.yaml", "--secret", "TOKEN", "--volume", volume, "--yes", "--follow"
    ).out
    assert all(f"{rank} /in-the-image uploaded shared 7 0\n" in log for rank in (0, 1))
    assert (slurm.home("ana") / "pulls").read_text() == "docker://lab.invalid/box:1 as puller\n"
    assert not slurm.attempt("grep -rl sesame-123 gpufleet-jobs", "ana").stdout


def test_commands_and_runs_go_into_the_container(slurm, image, run, tmp_path):
    (tmp_path / "task.yaml").write_text(f"config: {{slurm: {{image: {image}}}}}")
    run("launch", tmp_path / "task.yaml", "--name", "box", "--dev", "--env", "COLOUR=teal", "--yes")
    command = ("--", "sh", "-c", "echo $(ls /in-the-image) $COLOUR ${PWD##*/}")
    assert (
        gpufleet("ssh", "box", *command).out
        == gpufleet("exec", "box", *command).out
        == "/in-the-image teal work\n"
    )


def test_pyxis_is_preferred_and_gets_the_image_in_its_own_spelling(slurm, run):
    slurm.install("srun", PYXIS)
    slurm.install("apptainer", "exit 1")
    run(
        "launch",
        "--name",
        "box",
        "--dev",
        "--image",
        "nvcr.io/nvidia/pytorch:25.01-py3",
        "--env",
        "COLOUR=teal",
        "--yes",
    )
    assert gpufleet("exec", "box", "--", "printenv", "COLOUR").out == "teal\n"
    (folder,) = slurm.home("ana").glob("gpufleet-jobs/lab/*")
    options = (slurm.home("ana") / "pyxis").read_text().splitlines()
    assert options[:3] == [
        "--container-image=nvcr.io#nvidia/pytorch:25.01-py3",
        f"--container-name={folder.name}",
        f"--container-mounts={folder}:{folder}",
    ]
    assert options[-1] == f"--container-name={folder.name}"


def test_an_image_is_ignored_only_where_the_config_says_so(slurm, run, home):
    write_config(home, {"hpc": {"type": "slurm", "host": "ana", "runtime": "none"}})
    ran = run("launch", "--image", "ubuntu", "--yes", "--follow", "--", "echo", "bare")
    assert (ran.out.split()[-1], "The image is ignored" in ran.err) == ("bare", True)
