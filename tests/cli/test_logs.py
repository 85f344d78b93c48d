from tests.support.spending import LAUNCH


def test_following_a_job_that_fails_ends_with_its_exit_code(vendor, run):
    run(*LAUNCH, "--", "sh", "-c", "echo last words; exit 7")
    followed = run("logs", "train", "--follow")
    assert "last words" in followed.out
    assert "train failed: exit code 7" in followed.err
