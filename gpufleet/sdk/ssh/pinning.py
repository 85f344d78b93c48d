"""The variables and container flags that keep a job to its cards.

A queued job gets its cards with no gpufleet running, so these are templates, which shell/cards.sh fills in.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from gpufleet.errors import Rejected
from gpufleet.sdk.ssh.host import Card, HostInfo

# The shell splits these at spaces, and puts them into a sed script.
_PLAIN_KEY = re.compile(r"[\w:.-]+", re.ASCII)


class Pinning(NamedTuple):
    flags: Sequence[str]  # for a container's runtime, or for `env`
    variables: dict[str, str | None]  # None: the task's own value is dropped
    table: str = ""


def pinning(runtime: str, cards: Sequence[Card] | None, info: HostInfo) -> Pinning:
    """`runtime` is empty for a plain process. `cards` are of one model, or None for the whole machine."""
    if cards is None:
        everything = [flag for card in info.cards or () for flag in _device_flags(runtime, card)]
        flags = _flags(runtime, next(iter(info.cards or ()), Card(index=0)), "all", info)
        return Pinning(
            [*flags, *everything, *["--device=nvidia.com/gpu=all"] * _uses_cdi(runtime, info.cards)], {}
        )
    if not cards and runtime:  # CUDA images ask for every card.
        return Pinning([], {"NVIDIA_VISIBLE_DEVICES": "void", "CUDA_VISIBLE_DEVICES": ""})
    if not cards:
        return Pinning([], {"CUDA_VISIBLE_DEVICES": "", "ROCR_VISIBLE_DEVICES": ""})
    table = "\n".join(_table_row(runtime, card) for card in cards)
    if runtime:
        return Pinning(_flags(runtime, cards[0], "@indices@", info), {"NVIDIA_VISIBLE_DEVICES": None}, table)
    if not cards[0].buses:
        no_amd = {"ROCR_VISIBLE_DEVICES": ""} if any(card.buses for card in info.cards or ()) else {}
        return Pinning([], {"CUDA_VISIBLE_DEVICES": "@visible@", **no_amd}, table)
    # HIP would narrow the cards further by either of these.
    narrowing = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
    variables = {**dict.fromkeys(narrowing), "ROCR_VISIBLE_DEVICES": "@visible@"}
    return Pinning([f"--unset={name}" for name in narrowing], variables, table)


def _table_row(runtime: str, card: Card) -> str:
    if not _PLAIN_KEY.fullmatch(card.key or ""):
        raise Rejected(f"The driver gives GPU {card.index} no usable name: {card.key!r}")
    # UUIDs, since CUDA may number the cards differently.
    visible = ",".join(map(str, card.ordinals)) if card.buses else card.uuid or card.index
    own = [
        *_device_flags(runtime, card),
        *[f"--device=nvidia.com/gpu={card.index}"] * _uses_cdi(runtime, [card]),
    ]
    return f"<{card.key}> {card.index} {visible} {','.join(card.buses) or '-'} {' '.join(own)}"


def _uses_cdi(runtime: str, cards: Sequence[Card] | None) -> bool:
    return runtime == "podman" and not (cards and cards[0].buses)


def _device_flags(runtime: str, card: Card) -> list[str]:
    """With the systemd cgroup driver, a `daemon-reload` takes away each device that is not named."""
    is_needed = runtime and not _uses_cdi(runtime, [card])
    return [f"--device={path}" for path in card.devices] if is_needed else []


def _flags(runtime: str, card: Card, devices: str, info: HostInfo) -> list[str]:
    """What a container needs once, for any number of cards like this one."""
    if runtime and card.buses:
        group = (
            "keep-groups" if runtime == "podman" else "video" if info.kfd_group is None else info.kfd_group
        )
        return ["--device=/dev/kfd", f"--group-add={group}"]
    if runtime in ("", "podman"):
        return []
    if card.is_jetson:  # Its toolkit refuses --gpus.
        return ["--runtime=nvidia", f"--env=NVIDIA_VISIBLE_DEVICES={devices}"]
    # Without the inner quotes docker would split the list at its commas.
    gpus = devices if devices == "all" else f'"device={devices}"'
    return ["--gpus", gpus, *(f"--device={path}" for path in info.devices)]
