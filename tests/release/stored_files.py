"""Copies the files that the release wrote into `stored/` as text, and back into a home folder.

On the way back, every time in them moves forward by the same amount, and the fake clouds' new ports,
keys and ids take the place of those that were recorded.
"""

import hashlib
import re
import sqlite3
import time
from contextlib import closing
from datetime import datetime, timedelta
from pathlib import Path

STORED = Path(__file__).parent / "stored"
CLOUDS = ("runpod", "lambda_cloud", "fluidstack")
# Hidden folders are awkward in a repository.
FOLDERS = {"state": ".local/state/gpufleet", "cache": ".cache/gpufleet", "config": ".config/gpufleet"}
FOLDERS |= {"sources": "", "host": "host"}
_LONG_STEP = 300


def placeholders(home, clouds=()):
    values = {"@HOME@": str(home)}
    for fake in clouds:
        # A lease holds only in the account that it was set in, and this is how the release names one.
        account = hashlib.sha256(f"{fake.base_url}\n{fake.api_key}".encode()).hexdigest()[:16]
        values |= {f"@{fake.type}.account@": account, f"@{fake.type}.id@": next(iter(fake.machines))}
    return values


def store(scene, home, patterns, values):
    for folder, pattern in patterns:
        root = home / FOLDERS[folder]
        paths = [path for path in root.glob(pattern) if path.is_file()]
        assert paths, f"the release wrote no {folder}/{pattern}"
        for path in paths:
            target = STORED / scene / folder / path.relative_to(root)
            text = _dump(path) if path.suffix == ".db" else path.read_text()
            for placeholder, value in values.items():
                text = text.replace(value, placeholder)
            target.parent.mkdir(parents=True, exist_ok=True)
            (target.with_suffix(".db.sql") if path.suffix == ".db" else target).write_text(text)
    (STORED / scene / "written-at").write_text(f"{int(time.time())}\n")


def restore(scene, home, values, *, hours_ago=0):
    written_at = int((STORED / scene / "written-at").read_text())
    seconds = (int(time.time()) // _LONG_STEP - written_at // _LONG_STEP) * _LONG_STEP - hours_ago * 3600
    for folder, place in FOLDERS.items():
        for path in filter(Path.is_file, (STORED / scene / folder).rglob("*")):
            text = _moved(path.read_text(), written_at, seconds)
            for placeholder, value in values.items():
                text = text.replace(placeholder, value)
            target = home / place / path.relative_to(STORED / scene / folder)
            target.parent.mkdir(parents=True, exist_ok=True)
            if path.suffix == ".sql":
                _load(target.with_suffix(""), text, seconds)
            else:
                target.write_text(text)


def _dump(path):
    with closing(sqlite3.connect(path)) as database:
        (version,) = database.execute("PRAGMA user_version").fetchone()
        return "\n".join([f"PRAGMA user_version = {version};", *database.iterdump(), ""])


def _load(path, script, seconds):
    if path.name == "load.db":  # Its times are counts of steps.
        script += f"UPDATE cards SET recent_step = recent_step + {seconds // 30},"
        script += f" long_step = long_step + {seconds // _LONG_STEP};"
    with closing(sqlite3.connect(path)) as database:
        database.executescript(script)


def _moved(text, written_at, seconds):
    def move_date(match):
        return (datetime.fromisoformat(match[0]) + timedelta(seconds=seconds)).isoformat()

    def move_unix_time(match):
        is_a_time = abs(float(match[0]) - written_at) < 5 * 365 * 86_400
        return str((int if match[0].isdigit() else float)(match[0]) + seconds) if is_a_time else match[0]

    text = re.sub(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d", move_date, text)
    return re.sub(r"(?<![\w.-])(\d\.\d+e\+09|\d{10}(\.\d+)?)(?![\w-])", move_unix_time, text)
