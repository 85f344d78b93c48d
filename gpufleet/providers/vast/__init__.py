"""Vast.ai, a marketplace of other people's machines."""

import re

from gpufleet.sdk import Plugin, UsageError
from gpufleet.sdk.credentials import CloudSettings, KeyPlaces


class VastSettings(CloudSettings, frozen=True, kw_only=True):
    default_image: str = "vastai/pytorch:cuda-12.8.1-auto"
    disk_gb: int = 50
    verified_only: bool = True
    min_cuda_version: str = "12.8"  # of the host's driver; the default image needs this

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.default_image.strip():
            raise UsageError("default_image is empty", "Name an image, or remove the key.")
        if self.disk_gb < 1:
            raise UsageError("disk_gb must be at least 1")
        if not re.fullmatch(r"[0-9]{1,2}(\.[0-9])?", self.min_cuda_version):
            raise UsageError(
                f"min_cuda_version {self.min_cuda_version!r} is not a version", "Write it as 12.4."
            )


KEYS = KeyPlaces(
    variables=("VAST_API_KEY",), file="~/.config/vastai/vast_api_key", older_files=("~/.vast_api_key",)
)

plugin = Plugin(
    provider="gpufleet.providers.vast.provider:Vast",
    settings=VastSettings,
    discover=lambda search: KEYS.discover("vast", VastSettings()),
    looks_for=str(KEYS),
    aliases=("vastai",),
)
