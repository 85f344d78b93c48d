"""Running the scripts in shell/ where Slurm's commands are, and reading what each command said."""

import re
import shlex
from functools import cache
from pathlib import Path

from gpufleet.sdk import Deadline, ProviderError, Rejected, Uncertain
from gpufleet.sdk.ssh.connection import Connection, assignments, split_sections

_SCRIPTS = Path(__file__).with_name("shell")
_TIMED_OUT = (124, 137)  # timeout's exit codes
_SIGNALLED = range(129, 160)  # scancel's own codes go up to 255.
# After these, the controller may have done what it was asked.
_LOST = re.compile(
    r"timed out|zero bytes|connection (reset|closed|failure)|(send|receive|shutdown) failure|broken pipe"
    r"|missing socket|unexpected message|insane message|not connected|communication",
    re.I,
)
_PREFIX = re.compile(r"^(?:s[a-z_]+(?: error)?: )?(?:(?:error|fatal): )?")
_FIXES = {
    "configuration source": "Set SLURM_CONF, or give the provider a `host` that is a login node.",
    "contact slurm controller": "Is it down? `scontrol ping` tells.",
    "timed out": "The controller is busy or down.",
    "munge": "Check that munged runs on the login node.",
}


class Reply:
    """A script's output, by the names that it gave to `ask`."""

    def __init__(self, output: str, mark: str) -> None:
        self._sections = split_sections(output, mark)

    def __contains__(self, name: str) -> bool:
        return name in self._sections

    def text(self, name: str) -> str:
        return self._sections.get(name, "")

    def status(self, name: str) -> int:
        return int(self.text(f"{name} status").partition(" ")[0] or 0)

    def error(self, name: str) -> str | None:
        """What a command that failed said, on one line."""
        if not (status := self.status(name)):
            return None
        said = self.text(f"{name} status").partition(" ")[2].strip() or self.text(name)[-500:]
        lines = [_PREFIX.sub("", line.strip()).rstrip(".") for line in said.splitlines() if line.strip()]
        lines += ["timed out"] * (status in _TIMED_OUT)
        return "; ".join(list(dict.fromkeys(lines))[-3:]) or f"exit code {status}"

    def require(self, name: str) -> str:
        if error := self.error(name):
            fix = next((fix for words, fix in _FIXES.items() if words in error.lower()), "")
            raise ProviderError(f"Slurm does not list its {name}: {error}", fix)
        return self.text(name)

    def failure(self, name: str) -> ProviderError | None:
        """Of a command that changes something."""
        if not (error := self.error(name)):
            return None
        if self.status(name) in (*_TIMED_OUT, *_SIGNALLED) or _LOST.search(error):
            return Uncertain(f"Slurm gave no clear answer: {error}")
        return Rejected(f"Slurm refuses: {error}")


def script(name: str, /, **variables: object) -> str:
    """Outside text gets into a script only through these quoted variables."""
    return assignments(**variables) + source("base") + source(name)


@cache
def source(name: str) -> str:
    return (_SCRIPTS / f"{name}.sh").read_text(encoding="utf-8")


def run(connection: Connection, text: str, deadline: Deadline) -> Reply:
    with connection.session(text, deadline) as session:
        return Reply(b"".join(session.stream()).decode(errors="replace"), session.mark)


def ask(connection: Connection, deadline: Deadline, *words: str, then: str = "") -> Reply:
    """One command, as the section `answer`."""
    return run(connection, f"{source('base')}ask answer {shlex.join(words)}\n{then}\n:", deadline)
