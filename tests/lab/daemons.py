"""The lab's background programs. Their ids and logs are files, so a later process can stop them."""

import os
import shutil
import signal
import socket
import subprocess
from contextlib import ExitStack, suppress

from tests.support.waiting import wait_for

STARTUP_SECONDS = 280


def free_ports(count):
    with ExitStack() as held:
        return [
            held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)
        ]


class Daemons:
    def __init__(self, folder, *, detached=False):
        self._folder = folder
        self._children = {}
        # Unless meant to outlive us, they end with us even if we are killed.
        tied = not detached and shutil.which("setpriv")
        self._launcher = ["setpriv", "--pdeathsig", "KILL"] if tied else []

    def start(self, name, *command):
        """`command` must mention the folder: `stop` recognises it by that."""
        with (self._folder / f"{name}.log").open("ab") as log:
            child = subprocess.Popen(
                [*self._launcher, *map(str, command)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                env={"PATH": os.environ["PATH"] + ":/usr/sbin:/sbin", "HOME": str(self._folder)},
            )
        self._children[name] = child
        (self._folder / f"{name}.pid").write_text(str(child.pid))
        return child.pid

    def wait_for(self, condition, what):
        """Fails at once, with the end of its log, if a program has died."""

        def met():
            for name, child in self._children.items():
                if child.poll() is not None:
                    raise RuntimeError(f"{name} ended:\n{(self._folder / f'{name}.log').read_text()[-3000:]}")
            return condition()

        return wait_for(met, what, STARTUP_SECONDS)

    def stop(self, name):
        record = self._folder / f"{name}.pid"
        pid = int(record.read_text())
        child = self._children.pop(name, None)
        if child.poll() is None if child else self._is_ours(pid):
            with suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)
        if child:
            child.wait()
        else:
            wait_for(lambda: not self._is_ours(pid), f"{name} to end")
        record.unlink()

    def stop_all(self):
        for record in list(self._folder.glob("*.pid")):
            self.stop(record.stem)

    def _is_ours(self, pid):
        listing = subprocess.run(["ps", "-ww", "-o", "args=", "-p", str(pid)], capture_output=True, text=True)
        return str(self._folder) in listing.stdout
