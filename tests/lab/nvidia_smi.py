"""A stand-in for nvidia-smi that, like the real one, refuses unknown fields and options."""

import shutil
import uuid
from pathlib import Path

IDLE_H100 = {
    "name": "NVIDIA H100 80GB HBM3",
    "driver_version": "590.48.01",
    "memory.total": "81559 MiB",
    "memory.used": "0 MiB",
    "utilization.gpu": "0 %",
    "temperature.gpu": "31",
    "power.draw": "70.25 W",
    "mig.mode.current": "Disabled",
    "compute_mode": "Default",
    "ecc.errors.uncorrected.volatile.total": "0",
    "remapped_rows.pending": "No",
    "remapped_rows.failure": "No",
    "retired_pages.pending": "[N/A]",
    "clocks_throttle_reasons.hw_slowdown": "Not Active",
    "gpu_recovery_action": "None",
    "lost": "",  # not a real field: how the error message names the card
}


class Driver:
    """Installs `folder`/bin/nvidia-smi, and changes what it says."""

    def __init__(self, folder, gpus):
        self.folder = folder / "driver"
        self.folder.mkdir()
        (folder / "bin").mkdir(exist_ok=True)
        shutil.copy(Path(__file__).with_suffix(".sh"), folder / "bin/nvidia-smi")
        (self.folder / "calls").touch()
        (self.folder / "list").touch()
        self.cards = [{"index": str(i), "uuid": f"GPU-{uuid.uuid4()}", **IDLE_H100} for i in range(gpus)]
        self.processes = []
        self.unknown_fields = set()
        self.save()

    def set(self, index, fields):
        self.cards[index].update(fields)
        self.save()

    def add_process(self, index, pid, name="/usr/bin/python3"):
        self.processes.append({"gpu_uuid": self.cards[index]["uuid"], "pid": str(pid), "process_name": name})
        self.save()

    def fail(self, status, message):
        (self.folder / "failure").write_text(f"{status}\n{message}\n")

    def hang(self):
        (self.folder / "hang").touch()

    def recover(self):
        for name in ("hang", "failure"):
            (self.folder / name).unlink(missing_ok=True)

    @property
    def calls(self):
        return (self.folder / "calls").read_text().splitlines()

    def save(self):
        known = [field for field in ("index", "uuid", *IDLE_H100) if field not in self.unknown_fields]
        remapped = ["uuid", "gpu_uuid", "remapped_rows.pending", "remapped_rows.failure"]
        self._write("cards", known, self.cards)
        self._write("remapped", remapped, [{**card, "gpu_uuid": card["uuid"]} for card in self.cards])
        self._write("apps", ["gpu_uuid", "pid", "process_name"], self.processes)

    def _write(self, table, fields, rows):
        lines = [fields, *([row.get(field, "") for field in fields] for row in rows)]
        draft = self.folder / f"{table}.new"
        draft.write_text("".join("\t".join(line) + "\n" for line in lines))
        draft.replace(self.folder / table)
