"""The POSIX scripts in shell/, and the one way in which outside text gets into them."""

import shlex
from functools import cache
from pathlib import Path

_FOLDER = Path(__file__).with_name("shell")
ASKPASS = _FOLDER / "askpass.sh"


def script(name: str, /, **variables: object) -> str:
    """This script, after `base` and an assignment for each variable."""
    assignments = "".join(f"{key}={shlex.quote(str(value))}\n" for key, value in variables.items())
    return assignments + _read("base") + _read(name)


@cache
def _read(name: str) -> str:
    return (_FOLDER / f"{name}.sh").read_text(encoding="utf-8")
