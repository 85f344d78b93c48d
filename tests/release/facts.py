"""Describes the installed gpufleet as lines of text, such that an addition changes no existing line."""

import csv
import inspect
import io
import re
import typing
from importlib.metadata import entry_points
from pathlib import Path

import msgspec

from gpufleet.providers import api, contract

HERE = Path(__file__).parent
VIEWS = ("overview", "nodes", "gpus", "jobs", "prices", "problems")
GROUPS = ("owner", "namespace", "provider", "model")
TASK_SECRETS = ("HF_TOKEN", "SKYPILOT_DOCKER_PASSWORD")
PROVIDER_TYPES = ("demo", "fluidstack", "kubernetes", "lambda", "runpod", "ssh")


def commands(run, acme, monkeypatch):
    """Each flag with its short form and choices, and each command's arguments, from --help."""
    monkeypatch.setenv("COLUMNS", "200")
    top = run("--help").out
    names = re.findall(
        r"^ {2,4}([a-z][\w-]*)",
        "".join(re.findall(r"(?s)\ncommands.*?\n\n", top.replace("\n\n", "\n\n\n"))),
        re.M,
    )
    for command, text in {"gpufleet": top, **{name: run(name, "--help").out for name in names}}.items():
        yield f"{command} exists"
        for spelling in re.findall(r"^  (-\S+(?: \S+)*)", text, re.M):
            flags = re.findall(r"(?:^|, )(-[\w-]+)", spelling)
            value = spelling.split(", ")[-1].partition(" ")[2].partition(" ")[0]
            takes_value = bool(value) and not value[0].islower()
            yield f"{command} {flags[-1]}{' VALUE' * takes_value}"
            yield from (f"{command} {short} is {flags[-1]}" for short in flags[:-1])
            if value.startswith("{"):
                yield from (f"{command} {flags[-1]} {choice}" for choice in value.strip("{}").split(","))


def outputs(run, acme, monkeypatch):
    """JSON keys with their types, CSV columns with their places, and Prometheus samples."""
    acme.configure_all()
    choices = [(), *(("--view", view) for view in VIEWS), *(("--group-by", key) for key in GROUPS)]
    for choice in choices:
        name = " ".join(("--once", *choice))
        yield from _keys(f"{name} json: ", run(*choice, "--format", "json").json)
        yield from _columns(name, run(*choice, "--format", "csv").out)
        for line in run(*choice, "--format", "prometheus").out.splitlines():
            if not line.startswith("# HELP"):
                yield f"{name} prometheus: {re.sub(r'(?<=_seconds) [0-9]+$', '', line)}"
    launch = ("launch", "--name", "new", "--gpus", "L40S", "--format", "json")
    dry_run = run(*launch, "--dry-run", "--", "true").json
    yield from _keys("launch --dry-run json: ", dry_run | {"request": {}})
    yield from _keys("launch json: ", run(*launch, "--yes", "--", "true").json)
    run("down", "new", "--yes")
    yield from _keys("history json: ", run("history", "--format", "json").json)
    yield from _columns("history", run("history", "--format", "csv").out)


def _keys(path, value):
    if isinstance(value, dict):
        for key, inner in value.items():
            yield f"{path}.{key}"
            yield from _keys(f"{path}.{key}", inner)
    elif isinstance(value, list):
        for inner in value:
            yield from _keys(f"{path}[]", inner)
    elif value is not None:
        kind = {bool: "boolean", int: "number", float: "number", str: "text"}[type(value)]
        yield f"{path} is {'time' if re.fullmatch(r'[0-9-]{10}T[0-9:]{8}Z', str(value)) else kind}"


def _columns(name, text):
    header = next(csv.reader(io.StringIO(text)))
    return (f"{name} csv: column {place:02} is {title}" for place, title in enumerate(header, 1))


def tasks(run, acme, monkeypatch):
    """What reaches a provider of a task file that a user wrote, and of one that the release saved."""
    acme.configure("cloud")
    for secret in TASK_SECRETS:
        monkeypatch.setenv(secret, "not-a-real-password")
    for path in (HERE / "written" / "task.yaml", HERE / "stored" / "saved-task.yaml"):
        file = acme.home / path.name
        file.write_text(path.read_text().replace("@HOME@", str(acme.home)))
        (acme.home / "code").mkdir(exist_ok=True)
        (acme.home / "code" / "train.py").touch()
        shown = run("launch", file, "--dry-run", "--format", "json").json
        yield from (f"{path.name}: runs in {one['region']}" for one in shown["candidates"])
        yield from (f"{path.name}: the job gets {name}" for name in shown["request"]["variables"])
        for field, value in shown["request"]["task"].items():
            yield f"{path.name}: {field} = {value!r}".replace(str(acme.home), "~")


def settings(run, acme, monkeypatch):
    for name in PROVIDER_TYPES:
        plugin = entry_points(group="gpufleet.providers")[name].load()
        yield from (f"{name} is also called {alias}" for alias in plugin.aliases)
        yield from _parameters(name, _fields(plugin.settings))


def plugin_api(run, acme, monkeypatch):
    for module in (api, contract):
        for name in module.__all__:
            value = getattr(module, name)
            yield f"{module.__name__} exports {name}"
            if typing.get_origin(value) is typing.Literal:
                yield from (f"{name} may be {choice!r}" for choice in typing.get_args(value))
            elif inspect.isclass(value):
                yield from _class(name, value)
            elif inspect.isfunction(value):
                yield from _parameters(name, inspect.signature(value).parameters.values())
    yield f"OWNED_TIER = {api.OWNED_TIER!r}"
    yield f"USER_AGENT names {api.USER_AGENT.partition('/')[0]}"
    includes_both = issubclass(api.Node, api.Target) and issubclass(api.Job, api.Target)
    yield f"Target includes Node and Job: {includes_both}"


def _class(name, kind):
    if getattr(kind, "_is_protocol", False):
        yield from _protocol(name, kind)
        return
    for base in kind.__mro__[1:]:
        if any(getattr(module, base.__name__, None) is base for module in (api, contract)):
            yield f"{name} is a {base.__name__}"
    if issubclass(kind, msgspec.Struct):
        yield f"{name} is frozen: {kind.__struct_config__.frozen}"
        yield from _parameters(name, _fields(kind))
    elif not issubclass(kind, Exception) or inspect.isfunction(kind.__init__):
        yield from _parameters(name, inspect.signature(kind).parameters.values())
    if inspect.isabstract(kind):
        yield f"{name} must define exactly {sorted(kind.__abstractmethods__)}"
    inherited = {*dir(Exception), *dir(tuple)} if issubclass(kind, Exception | tuple) else ()
    fields = {*getattr(kind, "__struct_fields__", ()), *getattr(kind, "__dataclass_fields__", ())}
    for member in dir(kind):
        if not member.startswith("_") and member not in inherited and member not in fields:
            value = getattr(kind, member)
            yield f"{name}.{member} exists"
            if inspect.isroutine(value) and not member.startswith("test_") and callable(value):
                yield from _parameters(f"{name}.{member}", inspect.signature(value).parameters.values())
            elif isinstance(value, int | float | str):
                yield f"{name}.{member} = {value!r}"


def _protocol(name, kind):
    """Exact: an old plugin would not match a protocol with one more member, nor take one more argument."""
    own = [base for base in kind.__mro__ if base.__module__.startswith("gpufleet")]
    names = {member for base in own for member in (*vars(base), *inspect.get_annotations(base))}
    members = sorted(member for member in names if not member.startswith("_") or member == "__call__")
    yield f"{name} has exactly {members}"
    if getattr(kind, "_is_runtime_protocol", False):
        yield f"{name} works with isinstance"
    for member in members:
        if inspect.isfunction(method := getattr(kind, member, None)):
            bare = [
                one.replace(annotation=one.empty) for one in inspect.signature(method).parameters.values()
            ]
            yield f"{name}.{member} is exactly {inspect.Signature(bare)}"


def _fields(kind):
    """A struct's parameters, with the values that their default factories make."""
    factories = {field.name: field.default_factory for field in msgspec.structs.fields(kind)}
    return [
        one if factories[one.name] is msgspec.NODEFAULT else one.replace(default=factories[one.name]())
        for one in inspect.signature(kind).parameters.values()
    ]


def _parameters(name, parameters):
    parameters = list(parameters)
    yield f"{name} requires exactly {[one.name for one in parameters if one.default is one.empty]}"
    for place, one in enumerate(parameters):
        yield f"{name} takes {one.name}"
        if one.kind is one.POSITIONAL_OR_KEYWORD:
            yield f"{name} takes {one.name} in place {place}"
        is_made = callable(one.default) or repr(one.default) == "<factory>"
        if not is_made:
            yield f"{name} defaults {one.name} to {one.default!r}"


TOPICS = {topic.__name__: topic for topic in (commands, outputs, tasks, settings, plugin_api)}
