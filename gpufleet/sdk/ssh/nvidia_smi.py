"""Parsing nvidia-smi's output. A value that is bracketed or not a number is unknown, never zero."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import count

from msgspec.structs import replace

from gpufleet.sdk.ssh.host import Card, HostInfo, Process

CARD_FIELDS = (
    "index",
    "uuid",
    "name",
    "driver_version",
    "memory.total",
    "memory.used",
    "utilization.gpu",
    "temperature.gpu",
    "power.draw",
)
# Each field, the values that mean a fault, and what to call it.
_FAULTS = (
    ("ecc.errors.uncorrected.volatile.total", r"[1-9]\d*", "uncorrected ECC errors: {}"),
    ("remapped_rows.failure", r"Yes|[1-9]\d*", "row remapping failed"),
    ("remapped_rows.pending", r"Yes|[1-9]\d*", "row remapping awaits a reset"),
    ("retired_pages.pending", r"Yes", "page retirement awaits a reset"),
    ("clocks_throttle_reasons.hw_slowdown", r"Active", "hardware slowdown"),
    ("gpu_recovery_action", r"Reset|Reboot|Drain.*|.* Reset|.* Reboot", "the driver asks for: {}"),
)
HEALTH_FIELDS = ("index", "mig.mode.current", "compute_mode", *(field for field, _, _ in _FAULTS))
PROCESS_FIELDS = ("gpu_uuid", "pid", "process_name")  # The name is last, since it may hold commas.
_REMAPPED_FIELDS = ("uuid", "remapped_rows.pending", "remapped_rows.failure")

LOST = "lost: the driver cannot reach it"
STUCK = "nvidia-smi hangs, so the driver is stuck. Reboot the machine"
_DRIVER_FAULTS = {
    "version mismatch": "Driver/library version mismatch: the driver was upgraded. Reboot the machine",
    "couldn't communicate": "The NVIDIA driver is not loaded. Load it, or reboot the machine",
}
_NOT_FOUND_STATUS = "exit 127"
_LOST_CARD = re.compile(
    r"device handle for (?:GPU(\d{1,3}): |GPU ?|gpu )((?:[0-9A-F]+:)?[0-9A-F]+:[0-9A-F]+\.\d)?", re.I
)
_INDEX = re.compile(r"[0-9]{1,3}")


def number(text: str | None) -> float | None:
    found = re.fullmatch(r"([0-9]{1,12}(?:\.[0-9]+)?)(?: ?(?:%|MiB|W|C|kB))?", (text or "").strip())
    return float(found[1]) if found else None


def _read_cards(sections: Mapping[str, str]) -> tuple[Card, ...] | None:
    """None if the output does not show how many there are."""
    output = sections.get("cards", "")
    health, slices = _read_health(sections), _read_slices(sections.get("slices", ""))
    apps = sections.get("apps", "").splitlines()
    cards = {}
    for row in _card_rows(output):
        index = int(row["index"])
        known = "exit 0" in apps or f"answered {index}" in apps
        fields = {**row, **health.get(row["index"], {}), **health.get(row.get("uuid", ""), {})}
        cards[index] = _card(fields, slices.get(index, ()), known)
    for index in _lost_indices(output, list(cards)):
        cards[index] = Card(index=index, fault=LOST)
    if not cards and "No devices were found" not in output:
        return None
    return tuple(card for _, card in sorted(cards.items()))


def read_driver(sections: Mapping[str, str]) -> HostInfo:
    """The cards and their processes, and the driver's version and fault."""
    cards, output = _read_cards(sections), sections.get("cards", "").strip()
    version = next((_known(row.get("driver_version")) for row in _card_rows(output)), None)
    fault = STUCK if "stuck" in sections else _driver_fault(output) if cards is None else None
    files = _read_device_files(sections.get("minors", ""))
    cards = cards and tuple(replace(card, devices=files.get(card.uuid or "", ())) for card in cards)
    processes = tuple(_read_processes(sections.get("apps", "")))
    return HostInfo(cards=cards, fault=fault, driver=version, processes=processes)


def is_missing(sections: Mapping[str, str]) -> bool:
    return _NOT_FOUND_STATUS in sections.get("cards", "").splitlines()


def _read_device_files(output: str) -> dict[str, tuple[str, ...]]:
    """By UUID. A card's minor number need not be its index."""
    found = re.findall(r"^GPU UUID:\s*(\S+)\nDevice Minor:\s*([0-9]{1,3})$", output, re.M)
    return {uuid: (f"/dev/nvidia{minor}",) for uuid, minor in found}


def _driver_fault(output: str) -> str:
    if _NOT_FOUND_STATUS in output.splitlines():
        return "nvidia-smi was not found, nor amd-smi. Put one on the PATH of non-interactive logins"
    known = next((fault for words, fault in _DRIVER_FAULTS.items() if words in output), None)
    return known or f"nvidia-smi lists no cards: {' '.join(output.split())[:200]}"


def _read_processes(output: str) -> list[Process]:
    processes: dict[int, Process] = {}
    for uuid, pid, path in re.findall(r"^(GPU-[^,\s]*), *([0-9]{1,9}), *(.*)$", output, re.M):
        name = (_known(path.strip()) or "").split(" -")[0].rpartition("/")[2]
        process = processes.get(int(pid)) or Process(pid=int(pid), name=name or "process", cards=())
        processes[process.pid] = replace(process, cards=tuple(dict.fromkeys((*process.cards, uuid))))
    return list(processes.values())


def _card(fields: Mapping[str, str], slices: tuple[str, ...], processes_known: bool) -> Card:
    faults = [
        words.format(fields[field])
        for field, faulty, words in _FAULTS
        if re.fullmatch(faulty, fields.get(field, ""))
    ]
    if "[GPU is lost]" in fields.values():
        faults.append(LOST)
    if "[GPU requires reset]" in fields.values():
        faults.append("needs a reset")
    load = number(fields.get("utilization.gpu"))
    return Card(
        index=int(fields["index"]),
        uuid=_known(fields.get("uuid")),
        name=_known(fields.get("name")),
        memory_mib=number(fields.get("memory.total")),
        memory_used_mib=number(fields.get("memory.used")),
        load=load if load is not None and load <= 100 else None,
        temperature_c=number(fields.get("temperature.gpu")),
        power_w=number(fields.get("power.draw")),
        fault=", ".join(faults) or None,
        mig=fields.get("mig.mode.current") == "Enabled",
        slices=slices,
        prohibited=fields.get("compute_mode") == "Prohibited",
        processes_known=processes_known,
    )


def _known(text: str | None) -> str | None:
    return None if not text or text == "N/A" or text.startswith("[") else text


def _cells(output: str) -> Iterator[list[str]]:
    return ([cell.strip() for cell in line.split(",")] for line in output.splitlines() if "," in line)


def _card_rows(output: str) -> Iterator[dict[str, str]]:
    for cells in _cells(output):
        if not _INDEX.fullmatch(cells[0]):
            continue
        if len(cells) == len(CARD_FIELDS):
            yield dict(zip(CARD_FIELDS, cells, strict=True))
        else:
            # It is still a card, but its readings cannot be matched to the fields.
            uuid = cells.pop(1) if cells[1].startswith("GPU-") else ""
            yield {"index": cells[0], "uuid": uuid, "name": cells[1] if len(cells) > 1 else ""}


def _read_health(sections: Mapping[str, str]) -> dict[str, dict[str, str]]:
    """Fields by index or UUID. The output's first line names those that the driver knows."""
    asked, _, output = sections.get("health", "").partition("\n")
    tables = ((asked.split(","), output), (_REMAPPED_FIELDS, sections.get("remapped", "")))
    return {
        cells[0]: dict(zip(fields[1:], cells[1:], strict=True))
        for fields, text in tables
        for cells in _cells(text)
        if cells[0] and len(cells) == len(fields)
    }


def _read_slices(listing: str) -> dict[int, tuple[str, ...]]:
    blocks = re.findall(r"^GPU ([0-9]{1,3}):.*((?:\n +MIG .*)*)", listing, re.M)
    return {int(index): tuple(re.findall(r"^ +MIG +(\S+)", block, re.M)) for index, block in blocks}


def _lost_indices(output: str, listed: Sequence[int]) -> list[int]:
    """Older drivers name a lost card only by its bus: it then takes the lowest index that is missing."""
    lost: dict[str, str] = {}
    for index, bus in _LOST_CARD.findall(output):
        place = bus.upper().lstrip("0:") or index
        lost[place] = lost.get(place) or index
    named = [int(index) for index in lost.values() if index]
    missing = (index for index in count() if index not in listed and index not in named)
    return named + [next(missing) for index in lost.values() if not index]
