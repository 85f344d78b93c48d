"""Runs the gpufleet command as users and their scripts do."""

import json
import subprocess
import sys
from dataclasses import dataclass

COMMAND = (sys.executable, "-m", "gpufleet")


@dataclass
class Ran:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def gpufleet(*arguments, expect=0, stdin=None, **options):
    """In a process of its own, with no terminal. `expect=None` accepts any exit code."""
    feed = {"stdin": subprocess.DEVNULL} if stdin is None else {"input": stdin}
    done = subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, **feed, **options)
    return checked(Ran(done.returncode, done.stdout, done.stderr), expect)


def write_config(home, providers, **sections):
    """Where gpufleet looks by default. JSON is YAML."""
    path = home / ".config" / "gpufleet" / "config.yaml"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"providers": providers, **sections}, default=str, indent=1))
    return path


def checked(ran, expect):
    assert "Traceback" not in ran.err, ran.err
    assert "has a bug" not in ran.err, ran.err
    assert expect is None or ran.code == expect, f"exit code {ran.code}\n{ran.out}\n{ran.err}"
    return ran
