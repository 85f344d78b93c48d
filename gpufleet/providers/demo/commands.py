"""The few commands that the demo knows how to simulate. Nothing is ever run."""

from collections.abc import Sequence
from typing import NamedTuple

QUICK_SECONDS = 1


class Outcome(NamedTuple):
    output: str = ""
    seconds: float = QUICK_SECONDS
    exit_code: int = 0


def simulate(command: Sequence[str], host: str = "", model: str = "", gpus: int = 0) -> Outcome | None:
    """None for any other command."""
    match command:
        case ["echo", *words]:
            return Outcome(" ".join(words) + "\n")
        case ["nvidia-smi", *_]:
            return Outcome("".join(f"GPU {index}: {model} (simulated)\n" for index in range(gpus)))
        case ["hostname"]:
            return Outcome(f"{host}\n")
        case ["sleep", seconds] if seconds.isdecimal():
            return Outcome(seconds=float(seconds[:9]))
        case ["true"]:
            return Outcome()
        case ["false"]:
            return Outcome(exit_code=1)
    return None


def run_shell(host: str, model: str, gpus: int) -> int:
    """A simulated shell on standard input and output."""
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
            outcome = simulate(command, host, model, gpus)
            print(outcome.output if outcome else f"{command[0]}: not part of the demo\n", end="")
