"""The declarations of Slurm's own actions. Every start imports this, so their code is in `control`."""

from typing import Any

from gpufleet.sdk import ActionSpec


def _on_nodes(name: str, help: str, run: str, **fields: Any) -> ActionSpec:
    return ActionSpec(
        name,
        help,
        lambda provider, call: getattr(provider.control, run)(call),
        rows="node",
        check=lambda provider, call: provider.control.check_node(call, resumes=run == "resume"),
        **fields,
    )


def _resuming(name: str, key: str) -> ActionSpec:
    return _on_nodes(
        name,
        "let nodes take jobs again",
        "resume",
        key=key,
        takes_reason="accepted",
        needless=lambda node: f"{node.name} is not drained or down.",
    )


ACTIONS = (
    _on_nodes("cordon", "keep new jobs off nodes", "cordon", key="o", takes_reason="asked"),
    _resuming("uncordon", "u"),
    _resuming("resume", ""),  # Slurm's own word
    _on_nodes("drain", "keep new jobs off nodes", "drain", key="D", takes_reason="asked", waits=True),
    ActionSpec(
        "hold",
        "keep a waiting Slurm job from starting",
        lambda provider, call: provider.control.hold(call),
        rows="job",
        key="H",
        binding="hold-release",
        notes=lambda provider, job: ["It does not start until it is released."],
        needless=lambda job: f"{job.name} is already held." if "release" in job.actions else None,
    ),
    ActionSpec(
        "release",
        "let a held Slurm job start",
        lambda provider, call: provider.control.release(call),
        rows="job",
        key="H",
        binding="hold-release",
        needless=lambda job: f"{job.name} is not held." if "hold" in job.actions else None,
    ),
    ActionSpec(
        "delete-replica",
        "cancel one task of an array",
        lambda provider, call: provider.control.cancel_task(call),
        rows="replica",
        key="X",
        destroys=True,
        verb="end",
        notes=lambda provider, job: ["The array's other tasks go on."],
    ),
)
