import os
import shutil
import subprocess
from contextlib import contextmanager

import pytest

from gpufleet.providers.runpod.wrapper import STAGE_FILE, STATE_VARIABLE, split_end_mark, wrap
from tests.support.renting import LAUNCH_ID
from tests.support.requirements import missing

pytestmark = pytest.mark.slow


@pytest.fixture(params=["sh", "bash", "busybox"])
def container(request):
    """Starts the wrapper under each kind of `sh` that an image may have, and stops it as RunPod would."""
    shell = shutil.which(request.param) or missing(request.param)

    @contextmanager
    def start(command, state):
        fields = wrap(command, LAUNCH_ID)
        env = {"PATH": os.defpath, STATE_VARIABLE: str(state)}
        argv = fields["entrypoint"] + fields["cmd"]
        with subprocess.Popen(argv, executable=shell, env=env, stdout=subprocess.PIPE, text=True) as process:
            try:
                yield process
            finally:
                process.terminate()

    return start


def test_the_wrapper_outlives_its_command_and_repeats_only_the_exit_code(container, tmp_path):
    for output in ("ran", ""):
        with container(["sh", "-c", "printf ran; exit 6"], tmp_path) as process:
            assert split_end_mark(process.stdout.readline(), LAUNCH_ID) == (output, 6)
            assert process.poll() is None


def test_a_stop_reaches_the_command_and_is_not_a_success(container, tmp_path):
    command = ["sh", "-c", "trap 'echo saved; exit 0' TERM; echo ready; while :; do sleep 0.05; done"]
    with container(command, tmp_path) as process:
        process.stdout.readline()
        process.terminate()
        assert process.stdout.readline() == "saved\n"
    assert (tmp_path / STAGE_FILE).read_text() == "143\n"


def test_a_volume_that_cannot_be_written_is_told_of_and_the_command_still_runs(container, tmp_path):
    (tmp_path / "a-file").touch()
    with container(["true"], tmp_path / "a-file/state") as process:
        assert "cannot write to the volume" in process.stdout.readline()
        assert split_end_mark(process.stdout.readline(), LAUNCH_ID) == ("", 0)
