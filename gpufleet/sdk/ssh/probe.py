"""Reading a host's cards, their health, their processes and gpufleet's jobs, in one round trip."""

import math
import re
from collections.abc import Mapping, Sequence

import msgspec
from msgspec.structs import replace

from gpufleet.deadline import Deadline
from gpufleet.model import JobStatus
from gpufleet.sdk.ssh import amd_smi, nvidia_smi
from gpufleet.sdk.ssh.connection import Connection
from gpufleet.sdk.ssh.host import Card, HostedJob, HostInfo, JobRecord, Process, Ticket
from gpufleet.sdk.ssh.nvidia_smi import number
from gpufleet.sdk.ssh.rows import host_rows
from gpufleet.sdk.ssh.session import script, split_sections

__all__ = ["Card", "HostInfo", "host_rows", "probe"]

SMI_SECONDS = 12  # for all queries together
PROBE_SECONDS = 25
_LATEST_TIME = 2**33
_SIGKILLED = 137
_LARGEST_DISPLAY_MIB = 4096
_JOB_SECTION = re.compile(r"job ([0-9a-f]{12})")

_Outcome = tuple[JobStatus, str | None, int | None]  # with a reason and an exit code


def probe_script() -> str:
    return script(
        "probe",
        smi_seconds=SMI_SECONDS,
        card_fields=",".join(nvidia_smi.CARD_FIELDS),
        health_fields=",".join(nvidia_smi.HEALTH_FIELDS),
        process_fields=",".join(nvidia_smi.PROCESS_FIELDS),
    )


def probe(connection: Connection, deadline: Deadline) -> HostInfo:
    with deadline.within(PROBE_SECONDS) as step, connection.session(probe_script(), step) as session:
        return parse_probe(split_sections(session.read_until("end"), session.mark))


def parse_probe(sections: Mapping[str, str]) -> HostInfo:
    host = _pairs(sections.get("host", ""))
    info = _without_display_adapters(_read_drivers(sections))
    return replace(
        info,
        processes=_with_details(info.processes, sections, host),
        devices=tuple(re.findall(r"^/dev/[a-z-]+$", sections.get("devices", ""), re.M)),
        kfd_group=_whole(host.get("kfd_group")),
        jobs=tuple(
            _read_job(found[1], text, host)
            for name, text in sections.items()
            if (found := _JOB_SECTION.fullmatch(name))
        ),
        cpus=number(host.get("cpus")),
        memory_gib=_gib(host.get("MemTotal:")),
        memory_available_gib=_gib(host.get("MemAvailable:")),
        booted=_time(host.get("btime")),
        in_use=bool(number(host.get("logins"))),
        lease_timer=bool(host.get("timer")),
        identity={name: host[name] for name in ("boot_id", "system_uuid", "machine_id") if host.get(name)},
    )


def _read_drivers(sections: Mapping[str, str]) -> HostInfo:
    """The tool of a vendor whose cards the host does not have may be installed all the same."""
    nvidia, amd = nvidia_smi.read_driver(sections), amd_smi.read_driver(sections)
    if amd is None or "stuck" in sections:
        return nvidia
    if not nvidia.cards:
        # A processor's own graphics must not hide a broken NVIDIA driver.
        is_amd_host = any((card.memory_mib or math.inf) > _LARGEST_DISPLAY_MIB for card in amd.cards or ())
        return (
            amd if nvidia_smi.is_missing(sections) or (is_amd_host and not sections.get("minors")) else nvidia
        )
    after = nvidia.cards[-1].index + 1
    cards = (*nvidia.cards, *(replace(card, index=after + card.index) for card in amd.cards or ()))
    return replace(nvidia, cards=cards, processes=nvidia.processes + amd.processes)


def _without_display_adapters(info: HostInfo) -> HostInfo:
    """A small card counts as one beside a card with three times its memory."""
    largest = max((card.memory_mib or 0 for card in info.cards or ()), default=0)
    adapters = [
        card
        for card in info.cards or ()
        if "DGX Display" in (card.name or "")
        or 0 < (card.memory_mib or 0) <= min(_LARGEST_DISPLAY_MIB, largest / 3)
    ]
    if not adapters:
        return info
    keys = {card.key for card in adapters}
    return replace(
        info,
        cards=tuple(card for card in info.cards or () if card not in adapters),
        processes=tuple(process for process in info.processes if not keys.issuperset(process.cards)),
        display_adapters=tuple(card.name or "unnamed" for card in adapters),
    )


def _gib(kib: str | None) -> float | None:
    value = number(kib)
    return None if value is None else round(value / 2**20, 1)


def _pairs(text: str) -> dict[str, str]:
    return {key: value.strip() for key, _, value in (line.partition(" ") for line in text.split("\n"))}


def _time(text: str | None) -> float | None:
    seconds = number(text)
    return seconds if seconds is not None and seconds < _LATEST_TIME else None


def _whole(text: str | None) -> int | None:
    value = number(text)
    return None if value is None else int(value)


def _with_details(
    found: Sequence[Process], sections: Mapping[str, str], host: Mapping[str, str]
) -> tuple[Process, ...]:
    processes = {process.pid: process for process in found}
    containers = _pairs(sections.get("containers", ""))
    booted, ticks_per_second = _time(host.get("btime")), number(host.get("ticks")) or 100
    rows = re.findall(r"^([0-9]+(?:,[0-9]+)*) ([0-9]{1,12}) (\S+) (.*)$", sections.get("processes", ""), re.M)
    for pids, ticks, container, user in rows:
        lineage = tuple(map(int, pids.split(",")))
        if process := processes.get(lineage[0]):
            name, _, image = containers.get(container, "").partition(" ")
            processes[process.pid] = replace(
                process,
                lineage=lineage,
                user=None if user in ("", "UNKNOWN") else user,
                started=None if booted is None else round(booted + int(ticks) / ticks_per_second),
                container=None if container == "-" else container,
                container_name=name or None,
                image=image or None,
            )
    return tuple(processes.values())


def _read_job(launch_id: str, text: str, host: Mapping[str, str]) -> HostedJob:
    first_line, _, rest = text.partition("\n")
    try:
        record = msgspec.json.decode(first_line, type=JobRecord)
    except (ValueError, RecursionError):
        record = JobRecord(name=launch_id, cards=None)  # It may hold any card.
    state = _pairs(rest)
    uid, _, login = state.get("login", "").partition(" ")
    runtime = state.get("runtime", "")
    own = uid == host.get("uid")
    gone = own and "no such" in rest.lower()
    status, reason, exit_code = _outcome(state, host, gone)
    return HostedJob(
        launch_id=launch_id,
        record=record,
        status=status,
        reason=reason,
        exit_code=exit_code,
        login=login or None,
        endable=own or (host.get("uid") == "0" and runtime != "podman"),
        runtime=next((name for name in ("docker", "podman") if runtime.endswith(name)), None),
        sudo=own and runtime.startswith("sudo"),
        supervisor=_whole(state.get("supervisor")),
        container=state.get("container"),
        created=_time(state.get("created")),
        started=_time(state.get("started")),
        finished=_time(state.get("finished")),
        lease=state.get("lease"),
        ticket=_ticket(state) if status == "queued" else None,
    )


def _ticket(state: Mapping[str, str]) -> Ticket | None:
    found = re.fullmatch(r"([0-9]{1,9}) ([0-9]{1,4}) (.+)", state.get("ticket", ""))
    if not found or "claimed" in state:
        return None
    return Ticket(number=int(found[1]), count=int(found[2]), cards=tuple(found[3].split()))


def _is_of_an_earlier_boot(state: Mapping[str, str], host: Mapping[str, str]) -> bool:
    if state.get("boot") and host.get("boot_id"):  # A machine without a battery boots in the past.
        return state["boot"] != host["boot_id"]
    created, booted = _time(state.get("created")), _time(host.get("btime"))
    return created is not None and booted is not None and created < booted


def _outcome(state: Mapping[str, str], host: Mapping[str, str], gone: bool) -> _Outcome:
    if failure := state.get("failure"):
        return "failed", failure, None
    if "exit" in state:
        return _exited(state["exit"], state.get("oom"))
    if state.get("supervised") == "yes":
        if _ticket(state):
            return "queued", state.get("phase"), None
        return ("running", None, None) if "started" in state else ("starting", state.get("phase"), None)
    match state.get("inspected", "").split():
        case ["running" | "paused" | "restarting", _, _]:
            return "running", "its supervisor was killed, so its log here has stopped", None
        case ["exited" | "stopped" | "dead", code, oom]:
            return _exited(code, oom)
    if _is_of_an_earlier_boot(state, host):
        return "failed", "the machine restarted", None
    if "container" in state and "inspected" not in state and not gone:
        return "unknown", "its supervisor was killed, and this login cannot inspect its container", None
    return "failed", "it was killed, with no exit code", None


def _exited(code: str, oom: str | None) -> _Outcome:
    exit_code = _whole(code)
    if exit_code == 0:
        return "succeeded", None, 0
    if oom == "true":
        return "failed", "out of memory", exit_code
    if exit_code == _SIGKILLED:
        return "failed", "killed (exit code 137), perhaps for lack of memory", exit_code
    return "failed", f"exit code {code}", exit_code
