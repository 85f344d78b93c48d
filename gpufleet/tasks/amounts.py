"""CPUs, sizes and ports, as task files write them."""

import re

from gpufleet.documents import Located

MAX_PORTS = 1000

_NUMBER = r"([0-9]{1,15}(?:\.[0-9]*)?(?:e-?[0-9]{1,2})?|\.[0-9]+)"
# Binary whatever their spelling, as in SkyPilot: GB and Gi are the same.
_GIB_PER_UNIT = {"k": 2**-20, "m": 2**-10, "g": 1, "t": 2**10, "p": 2**20}


def read_cpus(field: Located) -> float:
    found = _match(field, rf"{_NUMBER}(m?)\+?", "8, 8+ or 0.5")
    return float(found[1]) / (1000 if found[2] else 1)


def read_gib(field: Located) -> float:
    found = _match(field, rf"{_NUMBER} ?(?:([kmgtp])i?b?)?\+?", "64, 64+ or 64GB")
    return float(found[1]) * _GIB_PER_UNIT[found[2] or "g"]


def read_memory_gib(field: Located, cpus: float | None) -> float:
    """A size, or `4x` for 4 GiB to each CPU."""
    if "x" not in field.text().lower():
        return read_gib(field)
    per_cpu = float(_match(field, rf"{_NUMBER}x\+?", "64, 64+, 64GB or 4x")[1])
    if cpus is None:
        raise field.error(f"{field.name} is given per CPU, but `cpus` is not set", "Set it, or give a size.")
    return per_cpu * cpus


def read_ports(field: Located) -> tuple[int, ...]:
    ports: list[int] = []
    for item in field.items():
        for text in item.text().split(","):
            found = re.fullmatch(r"([0-9]{1,5})(?:\s*-\s*([0-9]{1,5}))?", text.strip())
            first, last = (int(found[1]), int(found[2] or found[1])) if found else (0, 0)
            if not 1 <= first <= last <= 65535:
                raise item.error(f"{text[:60]!r} is not a port", "Write it as 8000 or 10000-10010.")
            ports += range(first, last + 1)
            if len(ports) > MAX_PORTS:
                raise item.error(f"{field.name} has more than the limit of {MAX_PORTS} ports")
    return tuple(dict.fromkeys(ports))


def _match(field: Located, pattern: str, examples: str) -> re.Match[str]:
    text = field.text().strip()
    found = re.fullmatch(pattern, text.lower())
    if not found or not float(found[1]):
        raise field.error(f"{field.name} cannot be {text[:60]!r}", f"Write it as {examples}.")
    return found
