"""Lambda Cloud."""

import re
from pathlib import Path

from gpufleet.sdk import Plugin, UsageError
from gpufleet.sdk.credentials import CloudSettings, KeyPlaces
from gpufleet.sdk.ssh.names import is_user_name


class LambdaSettings(CloudSettings, frozen=True, kw_only=True):
    ssh_key: Path | None = None
    # The API reports neither.
    ssh_user: str = "ubuntu"
    ssh_port: int = 22

    def __post_init__(self) -> None:
        super().__post_init__()
        if not is_user_name(self.ssh_user):
            raise UsageError(f"ssh_user {self.ssh_user!r} is not a user's name")
        if not 0 < self.ssh_port < 65536:
            raise UsageError("ssh_port must be from 1 to 65535")


def _key_in_file(text: str) -> str | None:
    match = re.search(r"^[ \t]*api_key[ \t]*=(.*)", text, re.MULTILINE)
    return match[1].strip().strip("'\"") if match else None


KEYS = KeyPlaces(
    variables=("LAMBDA_API_KEY", "LAMBDALABS_TOKEN"), file="~/.lambda_cloud/lambda_keys", parse=_key_in_file
)

plugin = Plugin(
    provider="gpufleet.providers.lambda_cloud.provider:Lambda",
    settings=LambdaSettings,
    discover=lambda search: KEYS.discover("lambda", LambdaSettings()),
    looks_for=str(KEYS),
    aliases=("lambda_cloud", "lambdalabs"),
)
