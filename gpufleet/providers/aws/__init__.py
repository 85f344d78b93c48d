"""AWS EC2. It is used only when it is configured."""

import ipaddress
import os
import re
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import urlsplit

from gpufleet.sdk import Plugin, Search, Settings, UsageError
from gpufleet.sdk.ssh import is_user_name

EVERYWHERE = "0.0.0.0/0"

_REGION = re.compile(r"[a-z]{2,5}(-[a-z]+)+-[0-9]{1,2}")
_ID_PREFIXES = {"subnet": "subnet", "security_group": "sg", "image": "ami"}


class AwsSettings(Settings, frozen=True, kw_only=True):
    profile: str | None = None
    regions: tuple[str, ...] = ()  # none: all that are enabled
    endpoint_url: str | None = None
    instance_role: bool = False  # credentials may come from the instance metadata address
    # These four exist in one region only, the first of `regions`.
    subnet: tuple[str, ...] = ()
    security_group: tuple[str, ...] = ()
    key_name: str | None = None
    image: str | None = None
    instance_profile: str | None = None
    disk_gb: int = 256
    public_ip: bool = True
    ssh_from: tuple[str, ...] = (EVERYWHERE,)
    ssh_key: Path | None = None
    ssh_user: str = "ubuntu"
    ssh_port: int = 22

    def __post_init__(self) -> None:
        for region in (it for it in self.regions if not _REGION.fullmatch(it)):
            raise UsageError(f"regions has {region!r}, which is no region", "Write it as us-east-1.")
        ids = {
            "subnet": self.subnet,
            "security_group": self.security_group,
            "image": filter(None, [self.image]),
        }
        for key, prefix in _ID_PREFIXES.items():
            for value in (it for it in ids[key] if not re.fullmatch(rf"{prefix}-[0-9a-f]+", it)):
                raise UsageError(f"{key} {value!r} is not an id", f"Give one such as {prefix}-0a1b2c3d.")
        if self.has_regional_ids and not self.regions:
            cause = "subnet, security_group, key_name and image each belong to one region"
            raise UsageError(cause, "Name it first in `regions`.")
        if self.endpoint_url is not None and not _is_endpoint(self.endpoint_url):
            raise UsageError(
                "endpoint_url is not an address", "Write it as https://host, with no login or query."
            )
        if not (self.ssh_from and all(map(_is_network, self.ssh_from))):
            raise UsageError("ssh_from must list IPv4 networks", "Write it as [203.0.113.0/24].")
        if self.security_group and self.ssh_from != (EVERYWHERE,):
            raise UsageError("ssh_from does not change a security_group of your own", "Keep one of the two.")
        if not 1 <= self.disk_gb <= 65536:
            raise UsageError("disk_gb must be from 1 to 65536")
        if not is_user_name(self.ssh_user):
            raise UsageError(f"ssh_user {self.ssh_user!r} is not a user's name")
        if not 0 < self.ssh_port < 65536:
            raise UsageError("ssh_port must be from 1 to 65535")

    @property
    def has_regional_ids(self) -> bool:
        return bool(self.subnet or self.security_group or self.key_name or self.image)


def _is_endpoint(text: str) -> bool:
    try:
        return bool(re.fullmatch(r"https?://[^\s@?#/]+[^\s@?#]*", text)) and urlsplit(text).port != 0
    except ValueError:
        return False


def _is_network(text: str) -> bool:
    try:
        return str(ipaddress.IPv4Network(text)) == text
    except ValueError:
        return False


def _propose(search: Search[AwsSettings]) -> Mapping[str, AwsSettings]:
    """Each profile. None names regions, since a machine in one that is left out would bill unseen."""
    import configparser

    files = configparser.RawConfigParser(strict=False)
    for variable, usual in (("AWS_CONFIG_FILE", "config"), ("AWS_SHARED_CREDENTIALS_FILE", "credentials")):
        files.read(Path(os.environ.get(variable) or f"~/.aws/{usual}").expanduser(), encoding="utf-8-sig")
    profiles = ["default"] if os.environ.get("AWS_ACCESS_KEY_ID") else []
    profiles += [section.removeprefix("profile ").strip() for section in files.sections()]
    return {
        "aws" if profile == "default" else f"aws-{profile}": AwsSettings(
            profile=None if profile == "default" else profile
        )
        for profile in profiles
        if " " not in profile
    }


plugin = Plugin(
    provider="gpufleet.providers.aws.provider:Aws",
    settings=AwsSettings,
    propose=_propose,
    looks_for="nothing unasked; `gpufleet init` proposes your profiles",
    aliases=("ec2",),
)
