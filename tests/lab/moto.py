"""moto's server, an AWS that this project did not write. `tests.fakes.aws` stands in front of it."""

import json
import socket
import sys
from contextlib import contextmanager

from tests.lab.daemons import Daemons, free_ports

IMAGES = {"x86_64": "ami-0deed1ea2000000aa", "arm64": "ami-0deed1ea2000000bb"}
NAME = "Base OSS Nvidia Driver GPU AMI (Ubuntu 24.04) 20261201"


@contextmanager
def moto_server(folder):
    """Yields its port."""
    images = [
        {
            "ami_id": key,
            "name": f"Deep Learning {'ARM64 ' * (cpu == 'arm64')}{NAME}",
            "description": "",
            "owner_id": "898082745236",
            "public": True,
            "architecture": cpu,
            "state": "available",
            "virtualization_type": "hvm",
            "root_device_name": "/dev/sda1",
            "root_device_type": "ebs",
        }
        for cpu, key in IMAGES.items()
    ]
    (folder / "images.json").write_text(json.dumps(images))
    checks = ("EC2_ENABLE_INSTANCE_TYPE_VALIDATION", "ENABLE_AMI_VALIDATION", "ENABLE_KEYPAIR_VALIDATION")
    variables = [f"MOTO_AMIS_PATH={folder}/images.json", *(f"MOTO_{name}=true" for name in checks)]
    (port,), daemons = free_ports(1), Daemons(folder)
    server = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", port]
    daemons.start("moto", "env", "AWS_EC2_METADATA_DISABLED=true", *variables, *server)
    try:
        daemons.wait_for(lambda: _answers(port), "moto")
        yield port
    finally:
        daemons.stop_all()


def _answers(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
