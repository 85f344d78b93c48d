"""Is a machine ever doubled, lost from sight, or destroyed against its lease, when all goes wrong?

    python -m benchmarks.soak [--launches 500] [--seed 1] [--team [URL]] [--vendors aws vast]

The method is in docs/development/measurements.md. It needs root, for the sshd on which VMs boot.
"""

import argparse
import os
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path

import botocore.loaders
import botocore.session

from benchmarks.soak.forker import Forker
from benchmarks.soak.scenario import Soak
from benchmarks.soak.world import VENDORS, Broken, World


def isolate(folder):
    """No real config, key or proxy; and no certificates, which are slow to load and of no use here."""
    path = os.environ["PATH"]
    os.environ.clear()
    os.environ.update(PATH=path, HOME=str(folder), SSL_CERT_DIR=str(folder), TMPDIR=str(folder))
    os.environ.update(GPUFLEET_RUNTIME_DIR=str(folder / "runtime"), AWS_EC2_METADATA_DISABLED="true")
    os.environ.update(AWS_SHARED_CREDENTIALS_FILE=str(folder / "aws" / "api-key"))


def share_aws_models():
    """botocore would read them anew for each of thousands of commands."""
    loader = botocore.loaders.create_loader()
    botocore.session.create_loader = lambda path: loader
    session = botocore.session.Session()
    for service in ("ec2", "sts", "ssm", "pricing"):
        session.create_client(service, "us-east-1", aws_access_key_id="-", aws_secret_access_key="-")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--launches", type=int, default=500, help="how many machines gpufleet is to rent")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument(
        "--team", nargs="?", const="", metavar="URL", help="three users share a folder, or this PostgreSQL"
    )
    parser.add_argument("--vendors", nargs="+", choices=VENDORS, default=VENDORS)
    options = parser.parse_args()
    began = time.monotonic()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        isolate(folder)
        share_aws_models()
        forkers = [Forker(folder / f"output-{number}") for number in range(2)]
        store = None if options.team is None else options.team or str(folder)
        world = stack.enter_context(closing(World(folder, options.seed, store, options.vendors)))
        soak = Soak(world, forkers)
        try:
            soak.run(options.launches)
        except Broken as broken:
            for arguments, code, said in soak.last_commands:
                print(f"$ gpufleet {' '.join(arguments)}\n{said}[exit {code}]")
            sys.exit(f"FAILED at name {world.counts['names tried']} of seed {options.seed}: {broken}")
    for what, count in sorted(world.counts.items()):
        print(f"{count:6}  {what}")
    print(
        f"No machine was doubled, lost or destroyed against its lease, in {time.monotonic() - began:.0f} s."
    )


if __name__ == "__main__":
    main()
