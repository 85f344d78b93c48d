"""The POSIX scripts in shell/, and the one way in which outside text gets into them."""

import shlex
from functools import cache
from pathlib import Path

_FOLDER = Path(__file__).with_name("shell")
ASKPASS = _FOLDER / "askpass.sh"


def script(*names: str, **variables: object) -> str:
    """These scripts in order, after `base` and an assignment for each variable."""
    assignments = "".join(f"{name}={shlex.quote(str(value))}\n" for name, value in variables.items())
    return assignments + "".join(map(_read, ("base", *names)))


@cache
def _read(name: str) -> str:
    return (_FOLDER / f"{name}.sh").read_text(encoding="utf-8")
