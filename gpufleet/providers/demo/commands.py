"""The few commands that the demo knows how to imitate. Nothing is ever run."""

from collections.abc import Sequence
from typing import NamedTuple

QUICK_SECONDS = 1


class Imitation(NamedTuple):
    output: str = ""
    seconds: float = QUICK_SECONDS
    exit_code: int = 0


def imitate(command: Sequence[str], host: str = "", model: str = "", gpus: int = 0) -> Imitation | None:
    """None for any other command."""
    match command:
        case ["echo", *words]:
            return Imitation(" ".join(words) + "\n")
        case ["nvidia-smi", *_]:
            return Imitation("".join(f"GPU {index}: {model} (simulated)\n" for index in range(gpus)))
        case ["hostname"]:
            return Imitation(f"{host}\n")
        case ["sleep", seconds] if seconds.isdecimal():
            return Imitation(seconds=float(seconds[:9]))
        case ["true"]:
            return Imitation()
        case ["false"]:
            return Imitation(exit_code=1)
    return None


def converse(host: str, model: str, gpus: int) -> int:
    """A stand-in for a shell, on standard input and output."""
    print(f"This is a simulated shell on {host}. Try nvidia-smi, hostname, echo or exit.")
    while True:
        try:
            command = input(f"demo@{host}:~$ ").split()
        except (EOFError, KeyboardInterrupt):
            print()
            return 0
        if command[:1] in (["exit"], ["logout"]):
            return 0
        if command:
            imitation = imitate(command, host, model, gpus)
            print(imitation.output if imitation else f"{command[0]}: not part of the demo\n", end="")
