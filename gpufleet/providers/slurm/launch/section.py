"""`config.slurm` of a task file."""

import re

import msgspec

from gpufleet.sdk import Rejected, Task

# gpufleet depends on its own values of these.
_OWN_OPTIONS = re.compile(
    r"--(array|chdir|comment|error|export|export-file|get-user-env|gpus.*|gres|hold|job-name|nodes|open-mode"
    r"|output|parsable|partition|requeue|time|wait|wrap|clusters|test-only|account|qos|reservation|constraint)"
)


class Section(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    account: str | None = None
    qos: str | None = None
    reservation: str | None = None
    constraint: str | None = None
    image: str | None = None  # in place of the task's, such as a whole path to a .sif or .sqsh file
    options: tuple[str, ...] = ()  # more of sbatch's, each as --name or --name=value


def section_of(task: Task) -> Section:
    try:
        section = msgspec.convert(task.config.get("slurm", {}), Section)
    except msgspec.ValidationError as error:
        fix = f"Its keys are {', '.join(Section.__struct_fields__)}."
        raise Rejected(f"config.slurm: {error}", fix) from None
    for option in section.options:
        if not re.fullmatch(r"--[a-z][-a-z]+(=[^\0]*)?", option):
            raise Rejected(
                f"config.slurm.options: {option!r} is not an option", "Write --name or --name=value."
            )
        if _OWN_OPTIONS.fullmatch(name := option.partition("=")[0]):
            raise Rejected(
                f"config.slurm.options: gpufleet sets {name} itself", "Use the task's own field for it."
            )
    return section
