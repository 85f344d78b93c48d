"""Lambda Cloud."""

from gpufleet.sdk import Plugin, UsageError
from gpufleet.sdk.credentials import CloudSettings, KeyPlaces
from gpufleet.sdk.ssh import is_user_name


class LambdaSettings(CloudSettings, frozen=True, kw_only=True):
    # The API reports neither.
    ssh_user: str = "ubuntu"
    ssh_port: int = 22

    def __post_init__(self) -> None:
        super().__post_init__()
        if not is_user_name(self.ssh_user):
            raise UsageError(f"ssh_user {self.ssh_user!r} is not a user's name")
        if not 0 < self.ssh_port < 65536:
            raise UsageError("ssh_port must be from 1 to 65535")


KEYS = KeyPlaces(variables=("LAMBDA_API_KEY", "LAMBDALABS_TOKEN"), file="~/.lambda_cloud/lambda_keys")

plugin = Plugin(
    provider="gpufleet.providers.lambda_cloud.provider:Lambda",
    settings=LambdaSettings,
    discover=lambda search: KEYS.discover("lambda", LambdaSettings()),
    looks_for=str(KEYS),
    aliases=("lambda_cloud", "lambdalabs"),
)
