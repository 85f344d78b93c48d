"""Stand-ins for amd-smi and rocm-smi, in each shape that their versions print, and the driver's files."""

import json

MIB = 2**20
IDLE_MI300X = {
    "name": "AMD Instinct MI300X",
    "total": 196592,
    "used": 283,
    "load": 0,
    "errors": 0,
    "pids": (),
}
# The keys of load, total memory, power and uncorrected errors.
_KEYS = {
    "5.7": ("gfx_usage", "vram", "average_socket_power", "uncorrectable"),
    "6.0": ("gfx_usage", "total_vram", "current_power", "total_uncorrectable"),
    "6.2": ("gfx_activity", "total_vram", "socket_power", "total_uncorrectable_count"),
    "7": ("gfx_activity", "total_vram", "socket_power", "total_uncorrectable_count"),
}
VERSIONS = tuple(_KEYS)
_WARNING = "WARNING: User is missing the following required groups: [render, video]\n"


def device(bus, **fields):
    return {**IDLE_MI300X, "bus": bus, **fields}


def amd_smi(devices, version="7"):
    """What each subcommand prints."""
    load, total, power, errors = _KEYS[version]

    def quantity(value, unit):
        return value if version < "6.1" or value == "N/A" else {"value": value, "unit": unit}

    def processes(it):
        infos = [
            {"name": "/usr/bin/python3", "pid": pid, "memory_usage": {"vram_mem": quantity(size, "B")}}
            for pid, size in it["pids"]
        ] or ["No running processes detected"]
        entries = [{"process_info": info} for info in infos]
        return entries[0] if version < "6.2" else {"process_list": entries}

    rows = {
        "list": lambda it: {"bdf": it["bus"], "uuid": f"uuid-{it['bus']}"},
        "static": lambda it: {
            "asic": {"market_name": it["name"]},
            "bus": {"bdf": it["bus"]},
            "vram": {"size": quantity(it["total"], "MB")},
            "driver": {{"5.7": "driver_version", "6.0": "VERSION"}.get(version, "version"): "6.8.5"},
        },
        "metric": lambda it: {
            "usage": "N/A" if it["load"] == "N/A" else {load: quantity(it["load"], "%")},
            "mem_usage": {total: quantity(it["total"], "MB"), "used_vram": quantity(it["used"], "MB")},
            "power": {power: quantity(140, "W")},
            "temperature": {"edge": "N/A", "hotspot": quantity(41, "C")},
            "ecc": {errors: it["errors"]},
        },
        "process": processes,
    }
    printed = {}
    for command, row in rows.items():
        table = [{"gpu": number, **row(it)} for number, it in enumerate(devices)]
        wrapped = version == "7" and command in ("static", "metric")
        printed[command] = _WARNING + json.dumps({"gpu_data": table} if wrapped else table, indent=4) + "\n"
    printed["list"] += json.dumps([{"ai_nic": 0, "bdf": "0000:01:00.0"}], indent=4)
    printed["metric"] *= 2 if version == "7" else 1
    return printed


def rocm_smi(devices, series="Card Series"):
    """Its JSON, and what --showpidgpus prints."""
    reply = {
        f"card{number}": {
            series: it["name"],
            "PCI Bus": it["bus"].upper(),
            "GPU use (%)": str(it["load"]),
            "GPU memory use (%)": "0",
            "VRAM Total Memory (B)": str(it["total"] * MIB),
            "VRAM Total Used Memory (B)": str(it["used"] * MIB),
            "Temperature (Sensor junction) (C)": "41.0",
            "Average Graphics Package Power (W)": "N/A (Secondary die)",
            "Current Socket Graphics Package Power (W)": "140.0",
        }
        for number, it in enumerate(devices)
    }
    held = [(pid, number) for number, it in enumerate(devices) for pid, size in it["pids"] if size]
    system = {"Driver version": "6.8.5", "PID99999": "opened-only, 0, 0, 0, 0"}
    system |= {f"PID{pid}": "python3, 1, 1024, 0, 0" for pid, _ in held}
    listing = "".join(f"PID {pid} is using 1 DRM device(s):\n{number} \n" for pid, number in held)
    return json.dumps({**reply, "system": system}), listing


def topology(devices):
    """By path. The driver numbers a CPU first, and here the cards in the reverse of the tools' order."""
    nodes = ["simd_count 0\nlocation_id 0\ndomain 0\ndrm_render_minor 0\n"]
    for number, it in reversed(list(enumerate(devices))):
        domain, bus, slot, function = (int(part, 16) for part in it["bus"].replace(".", ":").split(":"))
        place = f"location_id {bus << 8 | slot << 3 | function}\ndomain {domain}"
        nodes.append(f"simd_count 1216\n{place}\ndrm_render_minor {128 + number}\n")
    return {f"/sys/class/kfd/kfd/topology/nodes/{at}/properties": text for at, text in enumerate(nodes)}


def memory_file(it):
    return f"/sys/bus/pci/devices/{it['bus']}/mem_info_vram_used"


def install(host, devices, version="7"):
    """In place of the host's NVIDIA cards. The version `rocm-smi` has only that tool."""
    (host.folder / "bin/nvidia-smi").unlink()
    files = {"/dev/kfd": "", **{f"/dev/dri/renderD{128 + number}": "" for number in range(len(devices))}}
    host.add_files(
        {**files, **topology(devices), **{memory_file(it): str(it["used"] * MIB) for it in devices}}
    )
    folder = host.folder / "driver"
    if version == "rocm-smi":
        for name, text in zip(("json", "pids"), rocm_smi(devices), strict=True):
            (folder / name).write_text(text)
        host.install(
            "rocm-smi", f"cd {folder}; case $* in *--json) cat json ;; --showpidgpus) cat pids ;; esac"
        )
        return
    for command, text in amd_smi(devices, version).items():
        (folder / f"amd-{command}").write_text(text)
    unknown = "--vram" if version == "5.7" else "--none"
    host.install("amd-smi", f"case $* in *{unknown}*) exit 2 ;; *--json) cat {folder}/amd-$1 ;; esac")
