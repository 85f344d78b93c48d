"""What the user asks to launch: a task file in SkyPilot's format, with flags or the form over it."""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from importlib.metadata import entry_points
from pathlib import Path, PurePath
from typing import Annotated, Any

import msgspec
from msgspec.structs import replace

from gpufleet.documents import MAX_YAML_BYTES, Located, Source, convert, nearest, parse_documents, read_text
from gpufleet.errors import UsageError
from gpufleet.model import Task
from gpufleet.plugins import ENTRY_POINT_GROUP
from gpufleet.tasks.file_mounts import read_file_mounts
from gpufleet.tasks.findings import Findings
from gpufleet.tasks.outputs import read_outputs
from gpufleet.tasks.resources import CONTAINER_PREFIX, Price, read_resources
from gpufleet.tasks.uploads import read_workdir
from gpufleet.tasks.variables import read_variables
from gpufleet.tasks.volumes import read_volumes
from gpufleet.units import parse_lease

MAX_NODES = 10_000
MAX_NAME_LENGTH = 100
OWN_SECTION = "gpufleet"  # in `config`, beside a section for each type of provider

HONOURED = (
    "name",
    "resources",
    "num_nodes",
    "envs",
    "secrets",
    "setup",
    "run",
    "workdir",
    "file_mounts",
    "volumes",
    "config",
)
IGNORED = {
    "api_server_access": "there is no SkyPilot server to reach",
    "event_callback": "no script is run when the job's status changes",
    "inputs": "placement does not weigh the cost of moving data",
    "outputs": "placement does not weigh the cost of moving data",
    "pool": "the task runs once, not as a pool of workers",
    "service": "the task runs once, with no replicas, readiness probe or load balancer",
}
REFUSED = {
    "managed_secrets": "gpufleet stores no secrets. Name them under `secrets`, and export their values.",
}

_NodeCount = Annotated[int, msgspec.Meta(ge=1, le=MAX_NODES)]
_Lease = Annotated[int | None, parse_lease]


class _OwnSettings(msgspec.Struct, frozen=True, kw_only=True):
    """`config.gpufleet`: settings that SkyPilot's format lacks."""

    command: tuple[str, ...] = ()
    lease: _Lease = None
    down: bool = False
    dev: bool = False
    idle: _Lease = None
    outputs: dict[str, str] = {}
    max_price: Price | None = None  # for the whole launch
    tier: str | None = None


class Overrides(msgspec.Struct, frozen=True, kw_only=True):
    """The flags or the form's fields, as typed. One that is None or blank leaves the file's value."""

    name: str | None = None
    gpus: str | None = None  # "H100:8"
    cpus: str | None = None
    memory: str | None = None
    nodes: str | None = None
    image: str | None = None
    env: Sequence[str] = ()  # "K=V", or "K" for the value in the environment
    secrets: Sequence[str] = ()  # names; the values are in the environment
    provider: str | None = None
    max_price: str | None = None
    lease: str | None = None  # "4h", or "off"
    idle: str | None = None  # likewise
    down: bool | None = None
    command: Sequence[str] = ()  # an argument list
    run: str | None = None  # shell text
    no_rent: bool = False
    spot: bool | None = None
    queue: str | None = None
    dev: bool | None = None
    volumes: Sequence[str] = ()  # "NAME:PATH"
    outputs: Sequence[str] = ()  # "PATH" or "PATH:LOCAL"


class LaunchRequest(msgspec.Struct, frozen=True, kw_only=True):
    tasks: tuple[Task, ...]  # alternatives, of which one is launched
    ordered: bool = False  # prefer the earlier ones, rather than the cheapest
    max_price: float | None = None  # per hour, for the whole launch's rent
    may_rent: bool = True
    warnings: tuple[str, ...] = ()  # what is ignored, and why
    changes: tuple[str, ...] = ()  # what policy did


def build_request(task_file: Path | None, overrides: Overrides) -> LaunchRequest:
    """Raises one UsageError for all that is refused."""
    if task_file is None:
        return _read(Located.flag("launch", None, ""), overrides, None)
    text = read_text(task_file, "task file", limit=MAX_YAML_BYTES)
    return _read(_only_task(text, Source.of(task_file)), overrides, task_file.stem)


def parse_request(text: str, overrides: Overrides) -> LaunchRequest:
    """As `build_request`, from a task file's text."""
    return _read(_only_task(text, Source("task", Path())), overrides, None)


def saved_outputs(text: str) -> dict[str, Path]:
    """Those of a task file that `dump_request` wrote, whatever has become of its other files."""
    config = _only_task(text, Source("task", Path())).entries().get("config") if "outputs:" in text else None
    own = config.entries().get(OWN_SECTION) if config else None
    return {path: Path(local) for path, local in convert(own, _OwnSettings).outputs.items()} if own else {}


def _only_task(text: str, source: Source) -> Located:
    documents = parse_documents(text, source)
    if not documents:
        raise UsageError(f"{source.name}: the task file is empty", "Add `resources` and `run`.")
    header: Mapping[str, Located] = {}
    if len(documents) > 1 and set(documents[0].entries()) <= {"name"}:
        header = documents.pop(0).entries()
    if len(documents) > 1:
        raise documents[1].error(
            f"this is a pipeline of {len(documents)} tasks, and a launch runs one",
            "Put each task in a file of its own.",
        )
    return documents[0].holding({**header, **documents[0].entries()})


def _read(document: Located, overrides: Overrides, file_stem: str | None) -> LaunchRequest:
    findings = Findings()
    fields = findings.screen(document, HONOURED, IGNORED, REFUSED)
    fields |= _flags(name=("--name", overrides.name), num_nodes=("--nodes", overrides.nodes))
    own = _own_settings(fields, overrides, findings)
    base = _base_task(fields, own, overrides, findings)
    if not base.name:
        base = replace(base, name=_default_name(file_stem or ("dev" if overrides.dev else None), base))
    if overrides.dev or (own.dev and overrides.dev is None and not (overrides.command or overrides.run)):
        base = _as_dev_box(base, overrides, document, findings)
    elif file_stem and not (base.run or base.command):
        findings.warn(document, "the task has no `run`. For a box to work in, launch it with --dev")
    with findings.collecting():
        base = replace(base, outputs=read_outputs(own.outputs, overrides.outputs))
        if base.outputs and base.nodes > 1:
            raise UsageError("Outputs are fetched only from a job on one node", "Write them to a --volume.")
    section = fields.get("resources") or document.holding(None)
    alternatives = read_resources(section, _resource_flags(overrides), base, findings)
    if len(base.command) == 1 and " " in base.command[0]:
        findings.warn(
            document,
            "the command is one argument with spaces, and no shell splits it. "
            "Leave out its quotes, or put `sh -c` before it",
        )
    findings.raise_refusals()
    per_node = alternatives.max_node_price
    return LaunchRequest(
        tasks=tuple(replace(task, queue=overrides.queue or task.queue) for task in alternatives.tasks),
        may_rent=not overrides.no_rent,
        ordered=alternatives.ordered,
        max_price=own.max_price or (per_node and round(per_node * base.nodes, 6)),
        warnings=findings.warnings,
    )


def _as_dev_box(task: Task, overrides: Overrides, document: Located, findings: Findings) -> Task:
    if overrides.command:
        raise UsageError("--dev runs no command", "Launch the box, then use `gpufleet exec NAME -- COMMAND`.")
    if task.down:
        findings.warn(document, "--down has no effect on a dev box, which never ends. Give it a lease")
    return replace(task, dev=True, run=None, command=(), down=False)


def _flags(**by_key: tuple[str, str | None]) -> dict[str, Located]:
    """The flags that were given, by the key that each overrides."""
    return {
        key: Located.flag(flag, text, key) for key, (flag, text) in by_key.items() if text and text.strip()
    }


def _resource_flags(overrides: Overrides) -> dict[str, Located]:
    image = (overrides.image or "").strip()
    # `docker:27` is itself an image.
    if image and not re.match(f"{CONTAINER_PREFIX}[^0-9]", image):
        image = CONTAINER_PREFIX + image
    return _flags(
        accelerators=("--gpus", overrides.gpus),
        cpus=("--cpus", overrides.cpus),
        memory=("--memory", overrides.memory),
        image_id=("--image", image),
        cloud=("--provider", overrides.provider),
        use_spot=("--spot", None if overrides.spot is None else str(overrides.spot).lower()),
    )


def _own_settings(fields: Mapping[str, Located], overrides: Overrides, findings: Findings) -> _OwnSettings:
    sections = findings.read(fields.get("config"), Located.entries) or {}
    own = findings.read(sections.get(OWN_SECTION), partial(convert, kind=_OwnSettings)) or _OwnSettings()
    if own.command and "run" in fields and fields["run"].value:
        findings.refuse(
            fields["run"].error("`config.gpufleet.command` takes the place of `run`", "Keep one.")
        )
    flags = _flags(
        lease=("--lease", overrides.lease),
        max_price=("--max-price", overrides.max_price),
        idle=("--idle", overrides.idle),
    )
    kinds = {"lease": _Lease, "idle": _Lease, "max_price": Price}
    changes = {key: findings.read(flag, partial(convert, kind=kinds[key])) for key, flag in flags.items()}
    return replace(own, down=own.down if overrides.down is None else overrides.down, **changes)


def _base_task(
    fields: Mapping[str, Located], own: _OwnSettings, overrides: Overrides, findings: Findings
) -> Task:
    """All that the alternatives share."""
    read = findings.read
    variables = read_variables(fields, overrides.env, overrides.secrets, findings)
    typed = _flags(run=("run", overrides.run)).get("run")
    command = tuple(overrides.command) or (() if typed else own.command)
    mounts = read_file_mounts(fields.get("file_mounts"), variables, findings)
    return Task(
        name=read(fields.get("name"), _name) or "",
        nodes=read(fields.get("num_nodes"), partial(convert, kind=_NodeCount)) or 1,
        tier=own.tier,
        command=command,
        setup=read(fields.get("setup"), _script),
        run=None if command else read(typed or fields.get("run"), _script),
        env=variables.env,
        secrets=variables.secrets,
        registry=variables.registry,
        workdir=read(fields.get("workdir"), partial(read_workdir, variables=variables, findings=findings)),
        file_mounts=mounts.local,
        downloads=mounts.downloads,
        buckets=mounts.buckets,
        volumes=read_volumes(fields.get("volumes"), overrides.volumes, variables, findings),
        config=read(fields.get("config"), partial(_provider_sections, findings=findings)) or {},
        lease_seconds=own.lease,
        idle_seconds=own.idle,
        down=own.down,
    )


def _provider_sections(config: Located, findings: Findings) -> dict[str, Any]:
    """The sections that an installed type of provider will read and validate."""
    types = entry_points(group=ENTRY_POINT_GROUP).names
    sections = {}
    for key, section in config.given().items():
        if key in types:
            if findings.read(section, Located.entries):
                sections[key] = section.data()
        elif key != OWN_SECTION:
            meant = nearest(key, [*types, OWN_SECTION])
            findings.ignore(section, "no provider reads it" + (f". Did you mean `{meant}`?" if meant else ""))
    return sections


def _script(field: Located) -> str | None:
    if isinstance(field.value, tuple | Mapping):
        raise field.error(
            f"{field.name} must be shell text", f"Write `{field.key}: |`, and indent the lines."
        )
    if "\0" in field.text():
        raise field.error(f"{field.name} has a null character")
    return field.text() if field.text().strip() else None


def _name(field: Located) -> str:
    name = field.text().strip()
    if len(name) > MAX_NAME_LENGTH or not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]*", name):
        raise field.error(
            f"{name[:MAX_NAME_LENGTH]!r} cannot name a task",
            f"Use up to {MAX_NAME_LENGTH} letters, digits, `.`, `_` and `-`, with a letter or digit first.",
        )
    return name


def _default_name(file_stem: str | None, task: Task) -> str:
    """After the task file, the script that it runs, or its program."""
    words = task.command or (task.run or "").split()
    script = next((word for word in words if word.endswith((".py", ".sh"))), None)
    program = task.command[0] if task.command else ""
    name = re.sub(r"[^a-z0-9]+", "-", (file_stem or PurePath(script or program).stem).lower())
    return name[:MAX_NAME_LENGTH].strip("-") or "task"
