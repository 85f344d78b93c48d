"""A real Slurm on this machine, with GPUs that are dummy device files, and jobs that really run.

It has its own network, mounts and process ids, which takes root. So its users and jobs end with it, and
nothing outside reaches its daemons, which listen on every address. Other files are shared, as on a cluster.
"""

import os
import secrets
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from tests.lab.daemons import Daemons
from tests.lab.nvidia_smi import Driver
from tests.lab.sshd import SYSTEM_PATH, new_key
from tests.lab.tools import PREFIX, Unavailable
from tests.support.requirements import REPOSITORY
from tests.support.waiting import wait_for

MARKER = "slurm-lab"
USERS = {"ana": 61101, "ben": 61102}
NODES = {"h100-1": ("h100", 8), "h100-2": ("h100", 8), "a100-1": ("a100", 4), "old-1": ("", 2)}
PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch", "sshd", "ip", "busybox", "unshare", "nsenter")

_SLURM_CONF = """\
ClusterName=lab
SlurmctldHost=login(127.0.0.1)
SlurmUser=root
AuthType=auth/munge
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool/%n
SlurmctldPidFile=/run/slurmctld.pid
SlurmdPidFile=/run/slurmd-%n.pid
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
ReturnToService=2
KillWait=2
MaxJobCount=50000
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=1024
GresTypes=gpu,shard
SchedulerParameters=bf_interval=1,sched_interval=1,batch_sched_delay=0,sched_min_interval=0
NodeName=DEFAULT Sockets=2 CoresPerSocket=16 ThreadsPerCore=1 RealMemory=262144
NodeName=h100-1 NodeAddr=127.0.0.11 Port=7001 Gres=gpu:h100:8 Features=ib
NodeName=h100-2 NodeAddr=127.0.0.12 Port=7002 Gres=gpu:h100:8 Features=ib
NodeName=a100-1 NodeAddr=127.0.0.13 Port=7003 Gres=gpu:a100:4{shards}
NodeName=old-1 NodeAddr=127.0.0.14 Port=7004 Gres=gpu:2 Features=skylake,v100
PartitionName=main Nodes=h100-[1-2],a100-1 Default=YES DefaultTime=1:00:00 MaxTime=2-00:00:00
PartitionName=short Nodes=h100-[1-2] MaxTime=4:00:00
PartitionName=staff Nodes=old-1 AllowGroups=ben,root
"""
_ACCOUNTING_CONF = """\
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=127.0.0.1
AccountingStorageTRES=gres/gpu,gres/gpu:h100,gres/gpu:a100
AccountingStorageEnforce=associations,limits,qos
JobAcctGatherType=jobacct_gather/linux
"""
# An address beside 127.0.0.1 makes getaddrinfo admit that there is IPv4.
_BOOT = """\
set -e
ip link set lo up; ip address add 127.0.0.2/8 dev lo; hostname login
mount -t tmpfs -o mode=755 run /run; mkdir /run/munge /run/sshd
for file in passwd group hosts nsswitch.conf; do mount --bind "$0/etc/$file" "/etc/$file"; done
{uncover}
touch "$0/booted"
while :; do sleep 3600 & wait; done
"""


class Slurm:
    def __init__(self, folder, *, detached=False):
        self.folder = folder
        self.conf = folder / "etc/slurm.conf"
        self._daemons = Daemons(folder, detached=detached)
        self.environment = {"PATH": f"{folder}/bin:{SYSTEM_PATH}", "SLURM_CONF": str(self.conf)}

    def start(self, *, accounting=False):
        if os.geteuid() != 0:
            raise Unavailable("root, to give Slurm its own users and network")
        for program in (*PROGRAMS, *("slurmdbd", "mariadbd") * accounting):
            if not shutil.which(program, path=SYSTEM_PATH):
                raise Unavailable(program)
        self._write_files()
        isolated = ["unshare", "--net", "--uts", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child"]
        self._daemons.start("boot", *isolated, "sh", "-c", _BOOT.format(uncover=_uncover()), self.folder)
        self._daemons.wait_for((self.folder / "booted").exists, "the lab's namespaces")
        key = f"--key-file={self.folder}/state/munge.key"
        self._spawn("munged", "munged", "--foreground", "--force", key, "--seed-file=/run/munge/seed")
        self._spawn("sshd", shutil.which("sshd", path=SYSTEM_PATH), "-De", "-f", f"{self.folder}/etc/sshd")
        self._until("munge -n")
        if accounting:
            self._start_accounting()
        self.start_controller()
        if accounting:  # The controller has now told the database what a GPU is.
            self.run("sacctmgr -i add qos small MaxTRESPerUser=gres/gpu=2 MaxWall=1:00:00")
            self.run("sacctmgr -i modify user ana,ben set qos=normal,small defaultqos=normal")
        for node in NODES:
            self._spawn(node, "unshare", "--uts", "sh", "-c", f"hostname {node}; exec slurmd -D -N {node}")
        self.await_nodes()

    def stop(self):
        self._daemons.stop_all()
        shutil.rmtree(self.folder, ignore_errors=True)

    def home(self, user):
        return self.folder / "home" / user

    def entering(self, user="root"):
        """What to put before a command to run it on the login node, in the user's home folder."""
        boot = int((self.folder / "boot.pid").read_text())
        init = Path(f"/proc/{boot}/task/{boot}/children").read_text().split()[0]
        variables = {**self.environment, "HOME": self.home(user), "USER": user, "LOGNAME": user}
        return [
            *("nsenter", "-t", init, "-m", "-n", "-u", "-p"),
            *("setpriv", "--reuid", user, "--regid", user, "--init-groups"),
            *("env", "-C", str(self.home(user)), *(f"{name}={it}" for name, it in variables.items())),
        ]

    def attempt(self, command, user="root"):
        argv = [*self.entering(user), "sh", "-c", command]
        environment = {"PATH": SYSTEM_PATH}
        return subprocess.run(argv, env=environment, capture_output=True, text=True, stdin=subprocess.DEVNULL)

    def run(self, command, user="root"):
        done = self.attempt(command, user)
        assert done.returncode == 0, f"{command}: {done.stderr}"
        return done.stdout.strip()

    def submit(self, options, script="sleep 600", user="ana", *, until=None):
        """The job's id, once squeue says `until` of it: a state or a reason."""
        job = self.run(f"sbatch --parsable {options} --wrap {shlex.quote(script)}", user)
        if until:
            self.await_job(job, until)
        return job

    def await_job(self, job, word):
        wait_for(lambda: word in self.run(f"squeue -ht all -j {job} -o '%T %r'"), f"job {job}: {word}")

    def await_accounts(self, jobs):
        """Until the database has the start and the end of each, which may come in either order."""
        whole = f"id_job in ({','.join(jobs)}) and time_eligible and time_end and job_name != 'allocation'"
        wait_for(lambda: self.sql(f"select count(*) from lab_job_table where {whole}") == str(len(jobs)))

    def install(self, program, script):
        """Before the real one on the PATH, until `reset`."""
        path = self.folder / "bin" / program
        path.write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)

    def write_ssh_config(self, path):
        """Each user's name is a host that logs in as them. Nothing else can be reached."""
        through = shlex.join([*self.entering()[:7], "busybox", "nc", "127.0.0.1", "22"])
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(
            f"Host root {' '.join(USERS)}\nProxyCommand {through}\nHostKeyAlias login\n"
            + "".join(f"Host {user}\nUser {user}\n" for user in ("root", *USERS))
            + f"Host *\nProxyCommand false\nIdentityFile {self.folder}/etc/user_key\nIdentitiesOnly yes\n"
            f"UserKnownHostsFile {self.folder}/etc/known_hosts\nGlobalKnownHostsFile /dev/null\n"
        )
        return path

    def reset(self):
        """As it was started: no job, reservation or drain, and empty home folders."""
        for program in (self.folder / "bin").iterdir():
            program.unlink()
        shutil.rmtree(self.driver.folder)
        self.driver = Driver(self.folder, 8)
        self.cancel_all()
        self.stop_controller()
        if (self.folder / "etc/slurmdbd.conf").exists():
            self.sql("delete from lab_job_table; delete from lab_step_table")
        self.conf.write_text((self.folder / "etc/slurm.conf.first").read_text())
        self.run(f"find {self.folder}/home -mindepth 2 -delete; rm -f {self.folder}/state/resv_state*")
        # Ids go on, since the accounts remember the old ones.
        last = int((self.folder / "last-id").read_text()) + 1000
        (self.folder / "last-id").write_text(str(last))
        self.conf.write_text(f"{self.conf.read_text()}FirstJobId={last}\n")
        self.start_controller("-c")
        self.await_nodes()

    def sql(self, statements):
        return self.run(
            f"mariadb --no-defaults -N --socket=/run/db.sock slurm_acct_db -e {shlex.quote(statements)}"
        )

    def cancel_all(self):
        wait_for(lambda: not self.run("squeue -ho %F | sort -u | xargs -r scancel; squeue -h"), "jobs to end")

    def configure(self, *lines):
        """Until `reset`."""
        self.stop_controller()
        self.conf.write_text(self.conf.read_text() + "".join(f"{line}\n" for line in lines))
        self.start_controller()
        self.await_nodes()

    def start_controller(self, *flags):
        self._spawn("slurmctld", "slurmctld", "-D", *flags)
        self._until("test -s /run/slurmctld.pid && scontrol show partition")

    def stop_controller(self):
        self.run("pid=$(cat /run/slurmctld.pid); kill $pid; while kill -0 $pid; do sleep 0.02; done || true")

    def signal(self, daemon, name):
        self.run(f"kill -{name} $(cat /run/{daemon}.pid)")

    def await_nodes(self):
        states = f"sinfo -ahN -n {','.join(NODES)} -o %T"
        wait_for(lambda: not any(it in self.run(states) for it in ("unk", "*", "down")), "the nodes")

    def _until(self, command):
        self._daemons.wait_for(lambda: self.attempt(command).returncode == 0, command)

    def _spawn(self, name, *command):
        self.run(f"setsid -f {shlex.join(command)} >>{self.folder}/{name}.log 2>&1")

    def _start_accounting(self):
        options = f"--no-defaults --datadir={self.folder}/state/db --user=root --innodb-log-file-size=16M"
        options += " --innodb-flush-log-at-trx-commit=0 --skip-name-resolve --tmpdir=/run"
        self.run(f"mariadb-install-db {options} --skip-test-db")
        self._spawn("mariadb", "mariadbd", *options.split(), "--socket=/run/db.sock")
        password = secrets.token_hex(8)
        grant = f"grant all on *.* to slurm@'127.0.0.1' identified by '{password}'"
        self._until(f'mariadb --no-defaults --socket=/run/db.sock -e "{grant}"')
        settings = self.folder / "etc/slurmdbd.conf"
        settings.touch(0o600)
        settings.write_text(
            "DbdHost=login\nSlurmUser=root\nPidFile=/run/slurmdbd.pid\nStorageType=accounting_storage/mysql\n"
            f"StorageHost=127.0.0.1\nStorageUser=slurm\nStoragePass={password}\n"
        )
        for path in (self.conf, self.folder / "etc/slurm.conf.first"):
            path.write_text(path.read_text() + _ACCOUNTING_CONF)
        self._spawn("slurmdbd", "slurmdbd", "-D")
        self._until("sacctmgr -i add cluster lab")
        self.run("sacctmgr -i add account research,teaching")
        self.run("sacctmgr -i add user ana,ben account=research")

    def _write_files(self):
        folder, etc = self.folder, self.folder / "etc"
        folder.chmod(0o755)
        for name in ("etc", "dev", "state", "home/root", *(f"spool/{node}" for node in NODES)):
            (folder / name).mkdir(parents=True)
        (folder / MARKER).touch()
        (folder / "last-id").write_text("0")
        self.driver = Driver(folder, 8)
        said = subprocess.check_output(["slurmd", "-V"], env={"PATH": SYSTEM_PATH}, text=True)
        self.version = version = tuple(map(int, said.split()[1].split(".")[:2]))
        self.has_shards = version >= (22, 5)
        conf = _SLURM_CONF.format(folder=folder, shards=",shard:a100:16" * self.has_shards)
        for path in (self.conf, etc / "slurm.conf.first"):
            path.write_text(conf if self.has_shards else conf.replace(",shard\n", "\n"))
        (etc / "cgroup.conf").write_text("CgroupPlugin=disabled\n" * (version >= (24, 5)))
        for index in range(8):
            os.mknod(folder / f"dev/nvidia{index}", 0o020666, os.makedev(1, 3))
        (etc / "gres.conf").write_text(
            "".join(
                f"NodeName={node} Name=gpu File={folder}/dev/nvidia[0-{gpus - 1}] {model and f'Type={model}'}"
                "\n"
                for node, (model, gpus) in NODES.items()
            )
            + "NodeName=a100-1 Name=shard Count=16\n" * self.has_shards
        )
        (folder / "state/munge.key").touch(0o600)
        (folder / "state/munge.key").write_bytes(secrets.token_bytes(128))
        self._write_logins()

    def _write_logins(self):
        etc, everyone = self.folder / "etc", {"root": 0, **USERS}
        for user, uid in USERS.items():
            self.home(user).mkdir()
            os.chown(self.home(user), uid, uid)
        passwd = [f"{user}:*:{uid}:{uid}::{self.home(user)}:/bin/bash" for user, uid in everyone.items()]
        addresses = [f"127.0.0.{number} {node}" for number, node in enumerate(NODES, 11)]
        variables = " ".join(f"{name}={value}" for name, value in self.environment.items())
        for name in ("host_key", "user_key"):
            new_key(etc / name)
        files = {
            "passwd": [*passwd, "sshd:*:61000:65534::/run/sshd:/bin/false"],
            "group": [f"{user}:x:{uid}:" for user, uid in everyone.items()],
            "hosts": ["127.0.0.1 localhost login", *addresses],
            "nsswitch.conf": [f"{database}: files" for database in ("passwd", "group", "hosts")],
            "known_hosts": [f"login {(etc / 'host_key.pub').read_text()}"],
            "sshd": [
                f"ListenAddress 127.0.0.1:22\nHostKey {etc}/host_key\nAuthorizedKeysFile {etc}/user_key.pub",
                "PidFile none\nStrictModes no\nUsePAM no\nKexAlgorithms curve25519-sha256",
                f"SetEnv {variables}",
            ],
        }
        for name, lines in files.items():
            (etc / name).write_text("\n".join(lines) + "\n")


def _uncover():
    """Mounts that let its users run gpufleet, whose Python may be in a folder that only root may enter."""
    covered = {}
    PREFIX.parent.mkdir(parents=True, exist_ok=True)
    for needed in {Path(it).resolve() for it in (sys.base_prefix, sys.prefix, REPOSITORY, PREFIX.parent)}:
        if closed := [it for it in needed.parents if not it.stat().st_mode & 0o001]:
            covered.setdefault(closed[-1], []).append(needed)
    lines = []
    for closed, folders in covered.items():
        lines.append("open=$(mktemp -d -p /run); chmod 755 $open")
        for folder in sorted(folders):
            inside = f"$open/{shlex.quote(str(folder.relative_to(closed)))}"
            lines.append(f"mkdir -p {inside}; mount --bind {shlex.quote(str(folder))} {inside}")
        lines.append(f"mount --rbind $open {shlex.quote(str(closed))}")
    return "\n".join(lines)
