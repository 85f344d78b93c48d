"""What simulated commands, shells and jobs print. Nothing is ever run."""

import math
import shlex
import zlib
from collections.abc import Sequence
from typing import NamedTuple

from gpufleet.providers.demo.world import Machine, Run, moment

QUICK_SECONDS = 1

TICK_SECONDS = 0.25
TICKS_PER_ROUND = 120  # A log may begin at any round, as if older output had been rotated away.
ROUNDS_KEPT = 20
_BAR_TICKS = 24
_DIM, _RED, _GREEN, _YELLOW, _CYAN, _RESET = (f"\x1b[{code}m" for code in (2, 31, 32, 33, 36, 0))
_LEVELS = {"INFO": _GREEN, "WARN": _YELLOW, "ERROR": _RED}
_CRASH = f"""Traceback (most recent call last):
  File "/app/train.py", line 212, in <module>
    loss = model(batch).loss
{_RED}torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 11.25 GiB{_RESET}
"""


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


class JobLog:
    """The log of one replica that has started. The output of each tick depends only on its number."""

    def __init__(self, run: Run, rank: int, machine: Machine, container: str | None = None) -> None:
        self._run, self._rank, self._machine, self._container = run, rank, machine, container
        self._started_at = run.started_at or run.created_at
        self._seed = zlib.crc32(run.name.encode()) % 1000

    def ticks_by(self, time: float) -> int:
        return int((min(time, self._run.ends_at) - self._started_at) / TICK_SECONDS)

    def oldest_tick(self, time: float) -> int:
        return max(0, self.ticks_by(time) // TICKS_PER_ROUND - ROUNDS_KEPT) * TICKS_PER_ROUND

    def opening(self) -> str:
        run, machine = self._run, self._machine
        text = f"{_DIM}$ {shlex.join(run.command)}{_RESET}\n" if run.command else ""
        if outcome := simulate(run.command, machine.name, machine.model, run.gpus):
            return text + outcome.output
        where = f"rank {self._rank} of {run.replicas} on {machine.name}, {run.gpus} x {machine.model}"
        text += self._line(0, "INFO", f"{where} (simulated)")
        if run.activity == "idle":
            return text + self._line(0, "INFO", "no kernels are running")
        return text + _CRASH if run.activity == "crash" else text

    def between(self, first: int, last: int) -> str:
        return "".join(map(self._tick, range(first, last)))

    def _tick(self, tick: int) -> str:
        if self._container == "metrics":
            return "" if tick % 60 else self._line(tick, "INFO", "GET /metrics 200")
        if self._run.activity == "train":
            return self._training(tick)
        if self._run.activity == "serve":
            return self._serving(tick)
        return self._batch(tick) if self._run.activity == "batch" else ""

    def _training(self, tick: int) -> str:
        step, place = tick // 4 + 1, tick % TICKS_PER_ROUND
        into_bar = place - (TICKS_PER_ROUND - _BAR_TICKS)
        if into_bar == _BAR_TICKS - 1:
            return _bar("eval", _BAR_TICKS) + self._line(tick, "INFO", f"saved [/ckpt/step-{step}]")
        if into_bar >= 0:
            return _bar("eval", into_bar + 1)
        slow = self._rank == self._run.straggler
        if slow and place % 40 == 22:
            return self._line(tick, "WARN", "all-reduce took 2.9s: link ib2 is retransmitting")
        if place % 4:
            return ""
        loss = 1.4 + 6 / math.log(step + 2) + 0.03 * self._noise(tick)
        speed = (4.1 if slow else 9.6) + 0.3 * self._noise(tick + 1)
        figures = f"loss {_CYAN}{loss:.4f}{_RESET}  grad_norm {0.4 + 0.1 * self._noise(tick + 2):.3f}"
        return self._line(tick, "INFO", f"step {step}  {figures}  {speed:.1f}k tok/s")

    def _serving(self, tick: int) -> str:
        noise = self._noise(tick)
        if noise > 0.985:
            return self._line(tick, "WARN", "POST /v1/generate 429 the queue is full")
        if noise < 0.2:
            return ""
        return self._line(tick, "INFO", f"POST /v1/generate {_CYAN}200{_RESET} {40 + 600 * noise**4:.0f} ms")

    def _batch(self, tick: int) -> str:
        shard, place = divmod(tick, _BAR_TICKS)
        return _bar(f"shard {shard:05}", place + 1)

    def _line(self, tick: int, level: str, message: str) -> str:
        time = moment(self._started_at + tick * TICK_SECONDS)
        return f"{_DIM}{time:%H:%M:%S}{_RESET} {_LEVELS[level]}{level}{_RESET} {message}\n"

    def _noise(self, tick: int) -> float:
        return zlib.crc32(f"{tick * 7919}/{self._seed}/{self._rank}".encode()) % 2001 / 1000 - 1


def _bar(label: str, done: int) -> str:
    bar = f"{_CYAN}{'=' * done:<{_BAR_TICKS}}{_RESET}"
    return f"\r{label} {done / _BAR_TICKS:4.0%} |{bar}| {done}/{_BAR_TICKS}" + "\n" * (done == _BAR_TICKS)
