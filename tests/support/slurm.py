"""Slurm's commands as they once answered, and ways to look at what a provider lists."""

import os
import subprocess
import time

from gpufleet import sdk
from gpufleet.providers.slurm import plugin
from gpufleet.providers.slurm.records import JOB_COLUMNS, NODE_COLUMNS
from gpufleet.sdk.testing import rules
from tests.support.command import COMMAND, Ran, checked

MARK = "<q7Zk>"
NODE = {
    "Partition": "main*",
    "StateLong": "mixed",
    "Features": "(null)",
    "CPUsState": "4/28/0/32",
    "Memory": "262144",
    "AllocMem": "4096",
    "Reason": "none",
}
JOB = {
    **dict.fromkeys(("ArrayTaskID", "HetJobID", "HetJobOffset", "StartTime", "EndTime"), "N/A"),
    **dict.fromkeys(("tres-per-node", "tres-per-job", "tres-per-task"), "N/A"),
    "UserName": "ana",
    "Partition": "main",
    "State": "PENDING",
    "Reason": "Priority",
    "NumNodes": "1",
    "tres-alloc": "cpu=1,mem=1G,node=1",
    "SubmitTime": "1798217689",
    "TimeLimit": "1:00:00",
    "WorkDir": "/home/ana",
}

_COMMANDS = {
    "table": """[ "$1" != -V ] || exit; for word do format=$word; done
        sed "s/MARK/${format##*:}/g" "$here/${0##*/}.txt" """,
    "scontrol": """case $* in
        *partition) file=partitions ;; *reservation) file=reservations ;; *job) file=jobs ;;
        *node) file=nodes ;; *) file=config ;; esac; cat "$here/$file.txt" 2>/dev/null; :""",
    "id": 'case $1 in -u) echo 1000 ;; *) cat "$here/login.txt" ;; esac',
    "date": 'cat "$here/now.txt"',
    "absent": 'cat "$here/${0##*/}.txt"',
}


class Recorded:
    """Puts commands on the PATH that print files, with the caller's own mark after each field."""

    def __init__(self, folder, monkeypatch):
        self.folder = folder
        folder.mkdir()
        kinds = {
            "sinfo": "table",
            "squeue": "table",
            **dict.fromkeys(("sacct", "sacctmgr", "srun", "sstat"), "absent"),
        }
        for name in (*kinds, "scontrol", "id", "date"):
            text = _COMMANDS[kinds.get(name, name)].replace("MARK", MARK)
            (folder / name).write_text(f'#!/bin/sh\nhere={folder}\necho "{name} $*" >>$here/calls\n{text}\n')
            (folder / name).chmod(0o755)
        monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
        self.now = int(time.time())
        self.write(login="ana", now=self.now, partitions="PartitionName=main Default=YES State=UP")
        self.show()

    def write(self, **texts):
        for name, text in texts.items():
            (self.folder / f"{name}.txt").write_text(f"{text}\n" if text else "")

    def show(self, nodes=(), jobs=()):
        """Each is the fields that differ from NODE or JOB."""
        nodes = [{**NODE, "NodeList": f"n{number}", **it} for number, it in enumerate(nodes, 1)]
        jobs = [
            {**JOB, "JobID": str(n), "ArrayJobID": str(n), "Name": f"j{n}", **it}
            for n, it in enumerate(jobs, 1)
        ]
        self.write(sinfo=_table(nodes, NODE_COLUMNS), squeue=_table(jobs, JOB_COLUMNS))

    def replay(self, name, text, width):
        """A capture that has only the first columns."""
        columns = (NODE_COLUMNS if name == "sinfo" else JOB_COLUMNS).split(",")
        fields = text.removesuffix(f"{MARK}\n").replace(f"{MARK}\n", MARK).split(MARK)
        rows = [
            dict(zip(columns, fields[at : at + width], strict=False)) for at in range(0, len(fields), width)
        ]
        self.write(**{name: _table(rows, ",".join(columns))})

    @property
    def calls(self):
        return (self.folder / "calls").read_text().splitlines()


def _table(rows, columns):
    return "\n".join("".join(row.get(name, "") + MARK for name in columns.split(",")) for row in rows)


class Listed:
    """One listing, which has passed the contract's rules."""

    def __init__(self, provider):
        self.inventory = provider.inventory(soon())
        rules.check_inventory(provider, self.inventory, plugin.actions)
        self.nodes = {node.name: node for node in self.inventory.nodes}
        self.jobs = {job.name: job for job in self.inventory.jobs}
        self.queues = {queue.name: queue for queue in self.inventory.queues}

    def states(self, node):
        """A letter for each card: used, free, unavailable (x) or unknown (?)."""
        letters = {"used": "u", "free": "f", "unavailable": "x", "unknown": "?"}
        return "".join(letters[card.state] for card in self.nodes[node].cards)

    def cards_of(self, name):
        job = self.jobs[name].id
        found = {node.name: [it.index for it in node.cards if job in it.jobs] for node in self.nodes.values()}
        return {node: cards for node, cards in found.items() if cards}


def soon():
    return sdk.Deadline(120)


def on_login_node(lab, user, *arguments, expect=0, **variables):
    """gpufleet as that user runs it there, with no ssh."""
    argv = [
        *lab.entering(user),
        *(f"{name}={it}" for name, it in variables.items()),
        *COMMAND,
        *map(str, arguments),
    ]
    done = subprocess.run(argv, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    return checked(Ran(done.returncode, done.stdout, done.stderr), expect)


def jobs_by_name(run, *flags):
    return {
        job["name"]: job for job in run("--once", "--view", "jobs", "--format", "json", *flags).json["jobs"]
    }
