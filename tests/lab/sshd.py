"""GPU hosts on this machine: a real sshd and podman each, and a stand-in nvidia-smi.

Each has its own mounts and process ids, which takes root. So its users, /run and jobs end with it, and a
command run on it sees and signals only that host's processes.
"""

import json
import os
import shlex
import shutil
import socket
import subprocess
import tempfile
import uuid
from pathlib import Path

from tests.lab.image import build_image
from tests.lab.nvidia_smi import Driver
from tests.support.requirements import missing
from tests.support.waiting import wait_for

SYSTEM_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"
# `ubuntu` is root under another name, as podman runs only for root here.
USERS = {"root": 0, "ubuntu": 0, "team-a": 61001, "team-b": 61002}

_BOOT = """
set -e
mount -t tmpfs -o mode=755 run /run && mkdir /run/sshd && cp -r cdi /run/cdi
mount -t tmpfs shm /dev/shm
[ -z "$2" ] || ip link set lo up
mount --bind passwd /etc/passwd
if [ -d /var/lib/containers ]; then mount -t tmpfs containers /var/lib/containers; fi
while :; do
  if [ -e off ]; then sleep 0.05; else "$1" -D -e -f "$PWD/sshd_config" || sleep 0.05; fi
done
"""


def new_key(path, passphrase=""):
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", passphrase, "-f", path], check=True)
    return path


class Host:
    def __init__(self, name, gpus, own_network=False):
        self.name = name
        self._network = ["--net"] * own_network
        # Not below pytest's folder, which only root may enter.
        self.folder = Path(tempfile.mkdtemp(prefix="gpufleet-host-", dir="/tmp"))
        self.folder.chmod(0o755)
        self.port = _free_port()
        self.driver = Driver(self.folder, gpus)
        self.shared = self.folder / "shared"  # its /var/tmp
        self.shared.mkdir()
        self.shared.chmod(0o1777)
        self.environment = {
            "PATH": f"{self.folder}/bin:{SYSTEM_PATH}",
            "GPUFLEET_HOST_FOLDER": str(self.shared),
            "CONTAINERS_CONF": str(self.folder / "containers.conf"),
            "CONTAINERS_STORAGE_CONF": str(self.folder / "storage.conf"),
            "CONTAINERS_REGISTRIES_CONF": str(self.folder / "registries.conf"),
        }
        self._has_containers = False
        self._boot = None
        self._write_users()
        self._write_sshd_config()
        self._write_podman_config(gpus)

    def home(self, user="root"):
        return self.folder / "home" / ("root" if USERS[user] == 0 else user)

    @property
    def public_host_key(self):
        return (self.folder / "host_key.pub").read_text()

    @property
    def logins(self):
        return (self.folder / "sshd.log").read_text().count("Accepted publickey")

    def authorize(self, public_key):
        """For every user."""
        with (self.folder / "authorized_keys").open("a") as file:
            file.write(f"{public_key.strip()}\n")

    def install(self, program, script):
        path = self.folder / "bin" / program
        path.write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)

    def load_image(self):
        """Give its podman `tests.lab.image.IMAGE`."""
        if not shutil.which("podman", path=SYSTEM_PATH):
            missing("podman")
        self._has_containers = True
        self.run(f"podman load -q -i {build_image(self.folder)}")

    def entering(self):
        """What to put before a command to run it on this host."""
        return ["nsenter", "-t", self._init, "-m", "-p", *self._network]

    @property
    def _init(self):
        return wait_for(Path(f"/proc/{self._boot.pid}/task/{self._boot.pid}/children").read_text).split()[0]

    def wire_to(self, server, address, own_address):
        """Both have their own network. `server` takes ssh at `address`; this host, on loopback alone."""
        link = f"ip link add uplink netns {self._init} type veth peer name {self.name} netns {server._init}"
        subprocess.run(link.split(), env={"PATH": SYSTEM_PATH}, check=True)
        self.run(f"ip address add {own_address}/30 dev uplink && ip link set dev uplink up")
        server.run(f"ip address add {address}/30 dev {self.name} && ip link set dev {self.name} up")
        server.configure_sshd(f"ListenAddress {address}:{server.port}")

    def configure_sshd(self, line):
        self.go_silent()
        with (self.folder / "sshd_config").open("a") as file:
            file.write(f"{line}\n")
        self.come_back()

    def add_files(self, files):
        """Below /dev, /sys or /proc/driver, on this host alone. In /dev they are copies of /dev/null."""
        if any(path.startswith("/dev/") for path in files):
            self.run(
                "mkdir /run/dev && mount -t tmpfs -o mode=755 dev /run/dev && cd /run/dev && mkdir pts shm"
                " && cp -a /dev/null /dev/zero /dev/full /dev/tty /dev/*random /dev/ptmx /dev/fd /dev/std* ."
                " && mount --bind /dev/pts pts && mount --bind /dev/shm shm && mount --rbind /run/dev /dev"
            )
        for top in ("/sys/class", "/sys/bus", "/proc/driver"):
            if any(path.startswith(top) for path in files):
                self.run(f"mount -t tmpfs -o mode=755 fake {top}")
        for path, text in files.items():
            write = "cp -a /dev/null" if path.startswith("/dev/") else f"printf %s {shlex.quote(text)} >"
            self.run(f"mkdir -p {Path(path).parent} && {write} {path}")

    def reboot(self):
        """All its processes die at once, and its disk stays."""
        self._boot.kill()
        self._boot.wait()
        wait_for(lambda: not self._answers(), "sshd to end")
        self.start()
        self.run(f"echo {uuid.uuid4()} >/run/id; mount --bind /run/id /proc/sys/kernel/random/boot_id")

    def run(self, command):
        """A shell command's output, as root on this host, without ssh."""
        argv = [*self.entering(), "sh", "-c", command]
        environment = {**self.environment, "HOME": str(self.home())}
        done = subprocess.run(argv, env=environment, capture_output=True, text=True, stdin=subprocess.DEVNULL)
        assert done.returncode == 0, f"{command}: {done.stderr}"
        return done.stdout

    def drop_connections(self):
        self._end_sshd(listener=False)

    def go_silent(self):
        """Its sshd ends; its jobs go on."""
        (self.folder / "off").touch()
        wait_for(lambda: not self._end_sshd(listener=True) and not self._answers(), "sshd to end")

    def come_back(self):
        (self.folder / "off").unlink()
        wait_for(self._answers, f"sshd of {self.name}")

    def change_host_key(self):
        self.go_silent()
        (self.folder / "host_key").unlink()
        new_key(self.folder / "host_key")
        self.come_back()

    def start(self):
        sshd = shutil.which("sshd", path=SYSTEM_PATH)
        isolated = ["unshare", *self._network, "--mount", "--pid", "--fork", "--mount-proc", "--kill-child"]
        with (self.folder / "sshd.log").open("w") as log:
            self._boot = subprocess.Popen(
                [*isolated, "sh", "-c", _BOOT, "boot", sshd, *self._network],
                cwd=self.folder,
                env={"PATH": SYSTEM_PATH},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        wait_for(lambda: self._boot.poll() is not None or self._answers(), f"sshd of {self.name}")
        if self._boot.poll() is not None:
            missing(f"mount and pid namespaces ({(self.folder / 'sshd.log').read_text().strip()})")

    def stop(self):
        if self._boot and self._boot.poll() is None:
            if self._has_containers:
                self.run("podman rm -f -t 0 -a >/dev/null 2>&1 || true")  # Their cgroups would stay.
            self._boot.kill()
            self._boot.wait()
        shutil.rmtree(self.folder, ignore_errors=True)

    def _end_sshd(self, listener):
        rows = [row.split() for row in self.run("ps -e -o pid=,stat=,args=").splitlines()]
        pids = [
            pid
            for pid, state, *words in rows
            if words[0].startswith("sshd") and "Z" not in state and (listener or "[listener]" not in words)
        ]
        self.run(f"kill -KILL {' '.join(pids)} 2>/dev/null || true")
        return pids

    def _answers(self):
        if self._network:
            scan = [
                "nsenter",
                "-t",
                self._init,
                "--net",
                "ssh-keyscan",
                "-t",
                "ed25519",
                "-p",
                str(self.port),
            ]
            return b"ssh-ed25519" in subprocess.run([*scan, "127.0.0.1"], capture_output=True).stdout
        try:
            with socket.create_connection(("127.0.0.1", self.port), timeout=30) as connection:
                return connection.recv(4) == b"SSH-"
        except OSError:
            return False

    def _write_users(self):
        lines = ["sshd:*:61000:65534::/run/sshd:/bin/false"]
        for user, uid in USERS.items():
            self.home(user).mkdir(parents=True, exist_ok=True)
            os.chown(self.home(user), uid, uid)
            lines.append(f"{user}:*:{uid}:{uid}::{self.home(user)}:/bin/bash")
        (self.folder / "passwd").write_text("\n".join(lines) + "\n")

    def _write_sshd_config(self):
        new_key(self.folder / "host_key")
        (self.folder / "authorized_keys").touch()
        (self.folder / "banner").write_text("Authorised use only.\n0, GPU-banner, is no card\n")
        variables = " ".join(f"{name}={value}" for name, value in self.environment.items())
        (self.folder / "sshd_config").write_text(
            f"ListenAddress 127.0.0.1:{self.port}\nHostKey {self.folder}/host_key\nPidFile none\n"
            f"AuthorizedKeysFile {self.folder}/authorized_keys\nBanner {self.folder}/banner\n"
            f"StrictModes no\nUsePAM no\nKexAlgorithms curve25519-sha256\nSetEnv {variables}\n"
        )

    def _write_podman_config(self, gpus):
        (self.folder / "containers.conf").write_text(
            '[containers]\ndefault_ulimits = ["nofile=1024:1024", "nproc=1024:1024"]\n'
            '[engine]\ncgroup_manager = "cgroupfs"\nevents_logger = "none"\n'
            f'[network]\nnetwork_config_dir = "{self.folder}/networks"\n'
        )
        (self.folder / "storage.conf").write_text(
            f'[storage]\ndriver = "vfs"\ngraphroot = "{self.folder}/storage"\nrunroot = "/run/containers"\n'
        )
        # No pull leaves this machine.
        (self.folder / "registries.conf").write_text(
            "".join(
                f'[[registry]]\nlocation = "{name}"\nblocked = true\n'
                for name in ("docker.io", "lab.invalid")
            )
        )
        # A card shows in a container as the variable LAB_GPU_<index>.
        devices = [
            {"name": str(name), "containerEdits": {"env": [f"LAB_GPU_{name}=yes"]}}
            for name in (*range(gpus), "all")
        ]
        (self.folder / "cdi").mkdir()
        (self.folder / "cdi/nvidia.json").write_text(
            json.dumps({"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": devices})
        )


class Hosts:
    """Starts hosts, and keeps an SSH config in `home` that reaches them and nothing else."""

    def __init__(self, home):
        if os.geteuid() != 0:
            missing("root, to give each test host its own users and processes")
        for program in ("sshd", "ssh", "unshare", "nsenter", "busybox"):
            if not shutil.which(program, path=SYSTEM_PATH):
                missing(program)
        self.folder = home / ".ssh"
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.config = self.folder / "config"
        self.known_hosts = self.folder / "known_hosts"
        self.key = new_key(self.folder / "lab_key")
        self._entries = {}
        self._hosts = []
        self._listeners = []
        self._save()

    def start(self, name="gpu-01", gpus=4, *, behind=None, image=False, own_network=False):
        """A host that `ssh NAME` logs in to as root, through the jump host `behind` if there is one."""
        host = self._new(name, gpus, image, own_network)
        host.authorize(self.key.with_suffix(".pub").read_text())
        with self.known_hosts.open("a") as file:
            file.write(f"[127.0.0.1]:{host.port} {host.public_host_key}")
        self.alias(name, host.port, behind=behind)
        return host

    def start_vm(self, address, gpus=1, *, image=False):
        """A rented machine at `address`, on any port, that knows no key until `authorize`.

        Use a documentation address such as 192.0.2.1: nothing is sent there. Log in as ubuntu.
        """
        host = self._new(address, gpus, image)
        self.route(address, host.port)
        return host

    def alias(self, name, port, *, user="root", behind=None):
        way = f"ProxyJump {behind.name}" if behind else "ProxyCommand none"
        self._entries[name] = (
            f"HostName 127.0.0.1\nPort {port}\nUser {user}\n{way}\n"
            f"IdentityFile {self.key}\nIdentitiesOnly yes"
        )
        self._save()

    def route(self, address, port):
        self._entries[address] = f"ProxyCommand busybox nc 127.0.0.1 {port}"
        self._save()

    def hung_port(self):
        """A port that accepts connections and never speaks."""
        self._listeners.append(socket.create_server(("127.0.0.1", 0), backlog=512))
        return self._listeners[-1].getsockname()[1]

    def stop(self):
        for host in self._hosts:
            host.stop()
        for listener in self._listeners:
            listener.close()

    def _new(self, name, gpus, image, own_network=False):
        host = Host(name, gpus, own_network)
        self._hosts.append(host)
        host.start()
        if image:
            host.load_image()
        return host

    def _save(self):
        rest = (
            f"ProxyCommand false\nUserKnownHostsFile {self.known_hosts}\nGlobalKnownHostsFile /dev/null\n"
            f"IdentityFile {self.folder}/no_default_keys"
        )
        entries = {**self._entries, "*": rest}
        draft = self.folder / "config.new"
        draft.write_text("".join(f"Host {name}\n{entry}\n" for name, entry in entries.items()))
        draft.replace(self.config)


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]
