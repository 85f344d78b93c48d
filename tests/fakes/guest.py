"""What a rented machine runs by itself when it boots, as real processes on a lab host."""

import os
import signal
import subprocess
from contextlib import suppress


class Guest:
    """The timer's pause between two looks is its only figure that is shortened."""

    def __init__(self, host, script, variables, *, quick):
        self._host, self._group = host, None
        (quick_bin := host.folder / "quick").mkdir(exist_ok=True)
        if not (sleep := quick_bin / "sleep").exists():
            sleep.write_text('#!/bin/sh\n[ "$1" != 15 ] || set -- 0.2\nexec /bin/sleep "$@"\n')
            sleep.chmod(0o755)
        path = f"{quick_bin}:" * quick + host.environment["PATH"]
        with (host.folder / "guest.log").open("a") as log:
            process = subprocess.Popen(
                [*host.entering(), "sh", "-c", f"rm -rf /run/gpufleet\n{script}"],
                env={"PATH": path, "HOME": str(host.home()), **variables},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self._group = process.pid
        assert process.wait() == 0, (host.folder / "guest.log").read_text()

    def stop(self):
        with suppress(ProcessLookupError):
            os.killpg(self._group, signal.SIGKILL)
