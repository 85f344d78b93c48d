import pytest

from tests.support.spending import LAUNCH, configure


def test_following_a_job_that_fails_ends_with_its_exit_code(vendor, run):
    run(*LAUNCH, "--", "sh", "-c", "echo last words; exit 7")
    followed = run("logs", "train", "--follow")
    assert "last words" in followed.out
    assert "train failed: exit code 7" in followed.err


@pytest.mark.slow
def test_a_launch_that_went_without_a_log_is_not_called_unknown(runpod, home, run, brisk):
    configure(home, runpod)
    run(*LAUNCH)
    run("down", "train", "--yes")
    for saved in home.glob(".local/state/gpufleet/logs/*"):
        saved.unlink()
    assert "train is gone, and no log of it was saved" in run("logs", "train", expect=1).err
