import shutil
import subprocess
import sys
import uuid

from tests.support.requirements import missing
from tests.support.waiting import wait_for

RUNNING_JOBS = """
from gpufleet.fleet.opening import Options, open_fleet
from gpufleet.tui.run import DisplayOptions, run_dashboard

with open_fleet(Options(demo=True)) as fleet:
    run_dashboard(fleet, DisplayOptions(view="jobs", filter_text="name:pretrain-*"))
"""


def test_a_shell_gets_the_terminal_and_the_dashboard_gets_it_back():
    if not shutil.which("tmux"):
        missing("tmux")
    server = ["tmux", "-u", "-f", "/dev/null", "-L", f"gpufleet-{uuid.uuid4().hex}"]

    def after(*arguments, shows):
        subprocess.run([*server, *arguments], check=True)
        capture = [*server, "capture-pane", "-p"]
        wait_for(lambda: shows in subprocess.check_output(capture, encoding="utf-8"), shows)

    try:
        after("new-session", "-d", sys.executable, "-c", RUNNING_JOBS, shows="l logs")
        after("send-keys", "s", shows="simulated shell")
        after("send-keys", "exit", "Enter", shows="l logs")
        after("send-keys", "d", shows="Replicas")
    finally:
        subprocess.run([*server, "kill-server"], check=False)
