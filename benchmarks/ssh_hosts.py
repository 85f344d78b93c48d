"""How much do hung hosts delay the healthy ones?

    python -m benchmarks.ssh_hosts [--hosts 100] [--hung 10] [--rounds 3] [--jump]

Each host is its own SSH connection to one real sshd with a stand-in nvidia-smi; a hung host accepts the
connection and never speaks. It times a new provider's `watch` until every healthy host is published. The
same healthy hosts are timed with and without the hung ones, which come first in the list. Needs root.
"""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path

from gpufleet.deadline import Deadline
from gpufleet.providers.ssh import SshSettings
from gpufleet.providers.ssh.provider import SshProvider
from gpufleet.storage import Folders
from tests.lab.sshd import Hosts

TARGET_RATIO = 1.5


def seconds_until_published(healthy, hung, config):
    with tempfile.TemporaryDirectory() as folder:
        settings = SshSettings(hosts=(*hung, *healthy), ssh_config=config)
        provider = SshProvider("lab", settings, Folders(Path(folder), Path(folder)))
        began = time.monotonic()
        try:
            for inventory in provider.watch(Deadline(300)):
                assert len(inventory.nodes) == len(settings.hosts), "a host is not on screen"
                if sum(node.counts.free == 8 for node in inventory.nodes) == len(healthy):
                    return time.monotonic() - began
        finally:
            provider.close()
    sys.exit("Some healthy hosts were never published.")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--hosts", type=int, default=100)
    parser.add_argument("--hung", type=int, default=10)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--jump", action="store_true", help="reach every host through one jump host")
    options = parser.parse_args()
    hung = [f"hung-{number}" for number in range(options.hung)]
    healthy = [f"gpu-{number}" for number in range(options.hosts - options.hung)]
    with tempfile.TemporaryDirectory() as home:
        lab = Hosts(Path(home))
        try:
            jump = lab.start("bastion", 0) if options.jump else None
            for names, port in ((healthy, lab.start("server", 8).port), (hung, lab.hung_port())):
                for name in names:
                    lab.alias(name, port, behind=jump)
            rounds = [
                [seconds_until_published(healthy, hanging, lab.config) for hanging in ([], hung)]
                for _ in range(options.rounds)
            ]
        finally:
            lab.stop()
    without, with_hung = map(statistics.median, zip(*rounds, strict=True))
    print(f"{len(healthy)} healthy hosts, median of {options.rounds}: {without:.2f} s alone")
    print(f"beside {len(hung)} hung hosts: {with_hung:.2f} s")
    print(f"ratio {with_hung / without:.2f}, target {TARGET_RATIO}")
    return int(with_hung > TARGET_RATIO * without)


if __name__ == "__main__":
    sys.exit(main())
