"""Parsing the JSON of amd-smi, or else of rocm-smi. Every version's keys are tried, and `N/A` is unknown."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from statistics import fmean
from typing import Any, NamedTuple

from msgspec.structs import replace

from gpufleet.sdk.ssh.host import Card, HostInfo, Process

_BUS = re.compile(r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")
_QUANTITY = re.compile(r"([0-9]{1,15}(?:\.[0-9]+)?) ?([A-Za-z%°]*)")
_MIB_IN = {"B": 2**-20, "KB": 2**-10, "MB": 1, "GB": 2**10}  # It writes MB for MiB.
_PARTITION_MODES = {2: "dpx", 3: "tpx", 4: "qpx"}  # by their number; any more are cpx
_TWO_DIES = ("MI250", "MI250X")


class _Device(NamedTuple):
    """One row of either tool: a card, a die or a partition."""

    card: Card
    processes: Mapping[int, str]  # names, by pid


def read_driver(sections: Mapping[str, str]) -> HostInfo | None:
    """None where neither tool was asked."""
    if "amd list" not in sections and "rocm" not in sections:
        return None
    devices, version = _from_amd_smi(sections)
    if not devices:
        devices, version = _from_rocm_smi(sections)
    if not devices:
        tool, said = ("amd-smi", "amd list") if "amd list" in sections else ("rocm-smi", "rocm")
        return HostInfo(fault=f"{tool} lists no cards: {' '.join(sections[said].split())[:200]}")
    topology = _read_topology(sections.get("kfd", ""))
    cards, processes = [], dict[int, Process]()
    for index, group in enumerate(_by_card(devices)):
        cards.append(card := _joined(index, [device.card for device in group], topology))
        for pid, name in (it for device in group for it in device.processes.items()):
            process = processes.get(pid) or Process(pid=pid, name=name.rpartition("/")[2], cards=())
            processes[pid] = replace(process, cards=tuple(dict.fromkeys((*process.cards, card.buses[0]))))
    return HostInfo(cards=tuple(cards), processes=tuple(processes.values()), driver=version)


def _from_amd_smi(sections: Mapping[str, str]) -> tuple[list[_Device], str | None]:
    listed, static, metric, process = (
        _rows(sections.get(f"amd {name}", "")) for name in ("list", "static", "metric", "process")
    )
    devices, version = [], None
    for number in sorted({*listed, *static}):
        row = {**static.get(number, {}), **metric.get(number, {}), **listed.get(number, {})}
        bus = (_text(row, "bdf", "bus.bdf") or "").lower()
        if not _BUS.fullmatch(bus):
            continue
        version = version or _text(row, "driver.version", "driver.VERSION", "driver.driver_version")
        kinds = ("uncorrectable", "total_uncorrectable", "total_uncorrectable_count")
        errors = _quantity(row, *(f"ecc.{kind}" for kind in kinds))
        watts = ("socket_power", "average_socket_power", "current_power")
        processes = _processes(process[number]) if number in process else None
        card = Card(
            index=number,
            uuid=_text(row, "uuid"),
            name=_text(row, "asic.market_name"),
            buses=(bus,),
            memory_mib=_mib(row, "MB", "mem_usage.total_vram", "mem_usage.vram", "vram.size"),
            memory_used_mib=_mib(row, "MB", "mem_usage.used_vram"),
            load=_quantity(row, "usage.gfx_activity", "usage.gfx_usage"),
            temperature_c=_quantity(row, "temperature.hotspot", "temperature.edge"),
            power_w=_quantity(row, *(f"power.{name}" for name in watts)),
            fault=f"uncorrected ECC errors: {errors:.0f}" if errors else None,
            processes_known=processes is not None,
        )
        devices.append(_Device(card, processes or {}))
    return devices, version


def _processes(row: Mapping[str, Any]) -> dict[int, str] | None:
    """A process that has only opened the driver is listed on every card, with no memory."""
    entries = row.get("process_list", [row])
    if not isinstance(entries, list):
        return None
    found = {}
    for entry in entries:
        pid = _quantity(entry, "process_info.pid")
        if pid and _mib(entry, "B", "process_info.memory_usage.vram_mem") != 0:
            found[int(pid)] = _text(entry, "process_info.name") or "process"
    return found


def _from_rocm_smi(sections: Mapping[str, str]) -> tuple[list[_Device], str | None]:
    reply = next((it for it in _documents(sections.get("rocm", "")) if isinstance(it, dict)), {})
    system = reply["system"] if isinstance(reply.get("system"), dict) else {}
    # Each is a name, how many cards it uses, and three more numbers.
    entries = {
        key[3:]: str(it).rsplit(",", 4) for key, it in system.items() if re.fullmatch(r"PID[0-9]{1,9}", key)
    }
    names = {
        int(pid): words[0] for pid, words in entries.items() if [it.strip() for it in words[1:2]] != ["0"]
    }
    uses = re.findall(r"PID ([0-9]{1,9}) is using .*:\n([0-9 ]+)", sections.get("rocm pids", ""))
    cards_of = {int(pid): numbers.split() for pid, numbers in uses}
    devices = []
    for key, row in reply.items():
        bus = (_text(row, "PCI Bus") or "").lower()
        if not (re.fullmatch(r"card[0-9]{1,3}", key) and _BUS.fullmatch(bus)):
            continue
        name = _text(row, "Card Series", "Card series")
        watts = (f"{kind} Graphics Package Power (W)" for kind in ("Average", "Current Socket"))
        card = Card(
            index=int(key[4:]),
            name=None if (name or "").startswith("0x") else name,
            buses=(bus,),
            memory_mib=_mib(row, "B", "VRAM Total Memory (B)"),
            memory_used_mib=_mib(row, "B", "VRAM Total Used Memory (B)"),
            load=_quantity(row, "GPU use (%)"),
            temperature_c=_quantity(row, *(f"Temperature (Sensor {it}) (C)" for it in ("junction", "edge"))),
            power_w=_quantity(row, *watts),
            processes_known=names.keys() <= cards_of.keys(),
        )
        devices.append(
            _Device(card, {pid: it for pid, it in names.items() if key[4:] in cards_of.get(pid, ())})
        )
    return devices, _text(system, "Driver version")


def _by_card(devices: Sequence[_Device]) -> list[list[_Device]]:
    """Partitions differ only in their address's function. An MI250's dies are neighbours on the bus."""
    slots: dict[str, list[_Device]] = {}
    for device in devices:
        slots.setdefault(device.card.buses[0][:-1], []).append(device)
    cards: list[list[_Device]] = []
    for _, group in sorted(slots.items()):
        model = group[0].card.model
        if model in _TWO_DIES and cards and [it.card.model for it in cards[-1]] == [model]:
            cards[-1] += group
        else:
            cards.append(group)
    return sorted(cards, key=lambda group: group[0].card.index)


def _joined(index: int, parts: Sequence[Card], topology: Mapping[str, tuple[int, str]]) -> Card:
    first = parts[0]
    fault = next((part.fault for part in parts if part.fault), None)
    card = replace(first, index=index, fault=fault, load=None if (first.load or 0) > 100 else first.load)
    if parts[1:] and first.model not in _TWO_DIES:
        # Only the first partition has readings, and what each reports of the memory depends on its mode.
        mode = _PARTITION_MODES.get(len(parts), "cpx")
        used = max(filter(None, (part.memory_used_mib for part in parts)), default=None)
        return replace(card, mig=True, slices=(mode,) * len(parts), memory_mib=None, memory_used_mib=used)
    buses = tuple(part.buses[0] for part in parts)
    places = [topology[bus] for bus in buses if bus in topology]
    loads = [part.load for part in parts if part.load is not None and part.load <= 100]
    return replace(
        card,
        buses=buses,
        ordinals=tuple(ordinal for ordinal, _ in places),
        devices=tuple(device for _, device in places),
        load=fmean(loads) if loads else None,
        memory_mib=_sum([part.memory_mib for part in parts]),
        memory_used_mib=_sum([part.memory_used_mib for part in parts]),
        # No job can be kept to a card that the driver's topology lacks, so it is never called free.
        processes_known=all(part.processes_known for part in parts) and len(places) == len(parts),
    )


def _sum(values: Sequence[float | None]) -> float | None:
    return None if None in values else sum(filter(None, values), 0.0)


def _read_topology(output: str) -> dict[str, tuple[int, str]]:
    """By PCI address, a device's number in ROCR_VISIBLE_DEVICES and its render node."""
    nodes: dict[int, dict[str, int]] = {}
    for node, key, value in re.findall(r"/([0-9]{1,4})/properties:(\w+) ([0-9]{1,10})$", output, re.M):
        nodes.setdefault(int(node), {})[key] = int(value)
    found = {}
    for ordinal, it in enumerate(it for _, it in sorted(nodes.items()) if it.get("simd_count")):
        at = it.get("location_id", 0)
        bus = f"{it.get('domain', 0):04x}:{at >> 8:02x}:{at >> 3 & 31:02x}.{at & 7}"
        found[bus] = ordinal, f"/dev/dri/renderD{it.get('drm_render_minor', 0)}"
    return found


def _documents(output: str) -> Iterator[Any]:
    """Warnings may come before and between them."""
    end = 0
    for start in re.finditer(r"^[\[{]", output, re.M):
        if start.start() >= end:
            with suppress(ValueError, RecursionError):
                document, end = json.JSONDecoder().raw_decode(output, start.start())
                yield document


def _rows(output: str) -> dict[int, dict[str, Any]]:
    tables = (it.get("gpu_data", [it]) if isinstance(it, dict) else it for it in _documents(output))
    rows = (row for table in tables if isinstance(table, list) for row in table if isinstance(row, dict))
    return {row["gpu"]: row for row in rows if type(row.get("gpu")) is int}


def _values(row: Any, paths: Sequence[str]) -> Iterator[str]:
    """Those that are there, as text. A path is keys joined by dots."""
    for path in paths:
        value = row
        for key in path.split("."):
            value = value.get(key) if isinstance(value, dict) else None
        if isinstance(value, dict):
            value = f"{value['value']} {value.get('unit', '')}" if "value" in value else None
        if value is not None and (text := str(value).strip()) and not text.startswith("N/A"):
            yield text


def _text(row: Any, *paths: str) -> str | None:
    return next(_values(row, paths), None)


def _quantity(row: Any, *paths: str) -> float | None:
    return next((float(it[1]) for it in map(_QUANTITY.fullmatch, _values(row, paths)) if it), None)


def _mib(row: Any, bare_unit: str, *paths: str) -> float | None:
    found = filter(None, map(_QUANTITY.fullmatch, _values(row, paths)))
    return next(
        (float(it[1]) * _MIB_IN[unit] for it in found if (unit := it[2] or bare_unit) in _MIB_IN), None
    )
