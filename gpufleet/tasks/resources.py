"""A task file's `resources`, as one task for each alternative."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Annotated, Literal, NamedTuple

import msgspec
from msgspec.structs import replace

from gpufleet.catalogs import gpus
from gpufleet.documents import Located, convert, nearest
from gpufleet.model import Task
from gpufleet.tasks.accelerators import Choices, read_accelerators
from gpufleet.tasks.amounts import read_cpus, read_gib, read_memory_gib, read_ports
from gpufleet.tasks.findings import Findings
from gpufleet.tasks.images import images_by_region

MAX_ALTERNATIVES = 256
QUEUE_LABEL = "kueue.x-k8s.io/queue-name"
PRIORITY_LABEL = "kueue.x-k8s.io/priority-class"

HONOURED = (
    "accelerators",
    "gpus",
    "cpus",
    "memory",
    "disk_size",
    "ephemeral_storage",
    "infra",
    "cloud",
    "region",
    "zone",
    "instance_type",
    "image_id",
    "ports",
    "labels",
    "priority_class",
    "use_spot",
    "network_tier",
    "max_hourly_cost",
)
IGNORED = {
    "accelerator_args": "it sets up Cloud TPU VMs",
    "autostop": "nothing is stopped for being idle. Use --lease or --down to end the launch",
    "disk_tier": "each provider's standard disk is used",
    "job_recovery": "a job that fails or is preempted is not launched again",
    "local_disk": "machines are not chosen by their local disks",
    "priority": "it orders SkyPilot's own queue. Use `priority_class`",
    "spot_recovery": "a job that is preempted is not launched again",
}
REFUSED = {"volumes": "gpufleet attaches no volumes. On Kubernetes, mount a claim through `pod_config`."}

_LISTS = ("any_of", "ordered")
_PLACE_KEYS = ("cloud", "region", "zone")
# Words of SkyPilot's grammar, whichever providers are installed: what follows them in `infra` is one name,
# slashes included.
_ONE_NAME_FOLLOWS = ("k8s", "kubernetes", "ssh")

Fields = Mapping[str, Located]
Price = Annotated[float, msgspec.Meta(gt=0)]


class Alternatives(NamedTuple):
    tasks: tuple[Task, ...]
    ordered: bool
    max_node_price: float | None


def read_resources(section: Located, flags: Fields, base: Task, findings: Findings) -> Alternatives:
    """`base` with each set of resources that would do. `flags` replace those fields in all of them."""
    outer = _screen(section, findings, _LISTS)
    list_key, entries = _take_list(outer, findings)
    ordered = list_key == "ordered"
    tasks: list[Task] = []
    prices: set[float | None] = set()
    for entry in entries:
        written = _overlay(outer, entry)
        fields = _overlay(written, flags)
        if "region" not in fields and (region := _word_of(written.get("region"))):
            why = f"it is {_word_of(written['cloud'])}'s, and {fields['cloud'].text()} was chosen"
            findings.warn(written["region"], f"the region {region} is ignored: {why}")
        choices = findings.read(fields.get("accelerators"), read_accelerators) or Choices()
        if choices.ordered and list_key == "any_of":
            findings.warn(fields["accelerators"], "inside `any_of`, the order of `accelerators` is ignored")
        ordered |= choices.ordered and list_key is None
        prices.add(findings.read(fields.get("max_hourly_cost"), partial(convert, kind=Price)))
        for task in _variants(_with_needs(base, fields, findings), fields, choices, findings):
            tasks.append(task)
            if len(tasks) > MAX_ALTERNATIVES:
                raise section.error(f"there are more than the limit of {MAX_ALTERNATIVES} alternatives")
    if len(prices) > 1:
        findings.warn(section, "the lowest `max_hourly_cost` applies to every alternative")
    tasks = [task for index, task in enumerate(tasks) if task not in tasks[:index]]
    return Alternatives(tuple(tasks), ordered and len(tasks) > 1, min(filter(None, prices), default=None))


def _take_list(outer: dict[str, Located], findings: Findings) -> tuple[str | None, Sequence[Fields]]:
    """Remove `any_of` or `ordered`, and give its key and entries. Without one, the one entry is empty."""
    lists = [field for key in _LISTS if (field := outer.pop(key, None)) and field.value]
    if len(lists) > 1:
        findings.refuse(lists[1].error("`any_of` and `ordered` cannot be used together", "Keep one of them."))
    items = findings.read(lists[0], Located.items) if lists else None
    return (lists[0].key, [_screen(item, findings) for item in items]) if items else (None, [{}])


def _screen(section: Located, findings: Findings, also: tuple[str, ...] = ()) -> dict[str, Located]:
    """The honoured fields, with `gpus` as `accelerators` and `infra` as `cloud`, `region` and `zone`."""
    fields = findings.screen(section, HONOURED + also, IGNORED, REFUSED)
    if alias := fields.pop("gpus", None):
        if "accelerators" in fields:
            findings.refuse(alias.error("`gpus` is another name for `accelerators`", "Keep one of them."))
        fields["accelerators"] = alias
    if (infra := fields.pop("infra", None)) and infra.value is not None:
        if any(fields[key].value for key in _PLACE_KEYS if key in fields):
            findings.refuse(
                infra.error("`infra` takes the place of `cloud`, `region` and `zone`", "Keep one form.")
            )
        fields |= findings.read(infra, _split_infra) or {}
    return fields


def _split_infra(infra: Located) -> dict[str, Located]:
    cloud, _, rest = infra.text().strip().strip("/").partition("/")
    parts = [cloud, rest] if cloud.lower() in _ONE_NAME_FOLLOWS else [cloud, *rest.split("/")]
    if len(parts) > len(_PLACE_KEYS):
        raise infra.error(
            "`infra` has too many parts", "Write it as cloud, cloud/region or cloud/region/zone."
        )
    return {key: infra.holding(part) for key, part in zip(_PLACE_KEYS, [*parts, ""], strict=False)}


def _overlay(below: Fields, above: Fields) -> Fields:
    fields = {**below, **above}
    if "cloud" in above and (cloud := _word_of(below.get("cloud"))) and cloud != _word_of(above["cloud"]):
        # One cloud's region means nothing on another.
        fields = {key: field for key, field in fields.items() if key in above or key not in _PLACE_KEYS}
    if all("labels" in side and isinstance(side["labels"].value, Mapping) for side in (below, above)):
        fields["labels"] = above["labels"].holding({**below["labels"].entries(), **above["labels"].entries()})
    return fields


def _word_of(field: Located | None) -> str:
    return field.value.strip(" *").lower() if field and isinstance(field.value, str) else ""


def _name(field: Located) -> str | None:
    """None for the wildcard."""
    text = field.text().strip()
    if not text.isprintable():
        raise field.error(f"{field.name} must be one line of text")
    return None if text in ("", "*") else text


def _labels(field: Located) -> dict[str, str]:
    return {key: "" if value.value is None else value.text() for key, value in field.entries().items()}


def _with_needs(base: Task, fields: Fields, findings: Findings) -> Task:
    read = findings.read
    if zone := read(fields.get("zone"), _name):
        findings.warn(fields["zone"], f"the zone {zone} is ignored: placement goes by region")
    cpus = read(fields.get("cpus"), read_cpus)
    disks = (read(fields.get(key), read_gib) for key in ("disk_size", "ephemeral_storage"))
    network = read(fields.get("network_tier"), partial(convert, kind=Literal["standard", "best"]))
    labels = read(fields.get("labels"), _labels) or {}
    queue, priority = labels.pop(QUEUE_LABEL, None), labels.pop(PRIORITY_LABEL, None)
    priority_class = read(fields.get("priority_class"), _name)
    if priority and priority_class and priority != priority_class:
        findings.refuse(fields["priority_class"].error(f"the label {PRIORITY_LABEL} names another class"))
    return replace(
        base,
        cpus=cpus,
        memory_gib=read(fields.get("memory"), partial(read_memory_gib, cpus=cpus)),
        disk_gib=max(filter(None, disks), default=None),
        infra=read(fields.get("cloud"), _name),
        region=read(fields.get("region"), _name),
        instance_type=read(fields.get("instance_type"), _name),
        spot=bool(read(fields.get("use_spot"), partial(convert, kind=bool))),
        fast_network=network == "best",
        ports=read(fields.get("ports"), read_ports) or (),
        labels=labels,
        queue=queue or None,
        priority_class=priority_class or priority or None,
    )


def _unknown_model(model: str) -> str:
    meant = nearest(model, gpus.known_names())
    hint = f". Did you mean {meant}?" if meant else ""
    return f"{model} is not in the GPU catalog: only a card of that very name will match{hint}"


def _variants(task: Task, fields: Fields, choices: Choices, findings: Findings) -> Iterator[Task]:
    images = findings.read(fields.get("image_id"), partial(images_by_region, task=task, findings=findings))
    for accelerator in choices.accelerators:
        if accelerator.model and gpus.spec(accelerator.model) is None:
            findings.warn(fields["accelerators"], _unknown_model(accelerator.model))
        for region, image in (images or {task.region: None}).items():
            yield replace(
                task,
                gpus=accelerator.number,
                gpu_model=accelerator.model,
                gpu_memory_gib=accelerator.memory_gib,
                gpu_vendor=accelerator.vendor,
                region=region,
                image=image,
            )
