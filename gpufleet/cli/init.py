"""`gpufleet init`: a first config file, from what is found on this machine."""

import os
import re
import textwrap
from argparse import Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec

from gpufleet.cli import exit_codes
from gpufleet.cli.console import say
from gpufleet.cli.streams import only_data_on_stdout
from gpufleet.config import VERSION, Config, config_path
from gpufleet.documents import dump_yaml
from gpufleet.errors import FleetError, UsageError
from gpufleet.plugins import Chosen, Plugins, Selection, choose_providers, propose_providers
from gpufleet.sdk.plugin import Settings
from gpufleet.secret import Secret
from gpufleet.storage import make_private_folder
from gpufleet.text import plain

_COMMENT_WIDTH = 110
_HEAD = f"""\
# gpufleet's config. It holds no keys: they are read from where they were found.
# Remove the `# ` before a line to use it, and check the result with `gpufleet doctor`.
version: {VERSION}
"""
_TAIL = """\
## Rules for launches.
# policy:
#   max_price: 40.00  # USD per hour, for one launch
#   default_lease: 8h

## When a held GPU counts as idle, and what spending is a problem.
# idle: {load_percent: 5, after: 1h}
# budget: {per_day: 2500}
"""


def init(arguments: Namespace) -> int:
    if arguments.demo:
        raise UsageError("The demo needs no config", "Run `gpufleet init` without --demo.")
    plugins = Plugins()
    selection = Selection(False, arguments.context, arguments.all_contexts, arguments.provider)
    with only_data_on_stdout():
        found = [one for one in choose_providers(plugins, Config(), selection) if one.settings]
        proposed = [] if arguments.provider else propose_providers(plugins, found)
    text = "\n".join([_HEAD, *_providers(plugins, found, proposed), _TAIL])
    if arguments.dry_run:
        print(text, end="")
        return exit_codes.OK
    path = config_path(Path(arguments.config) if arguments.config else None)
    _create(path, text)
    say(f"Wrote {path}")
    for heading, providers in (("In use", found), ("Commented out", proposed)):
        say(f"  {heading}: {', '.join(_short(one.name) for one in providers) or 'no provider'}")
    say("Edit it, then run `gpufleet doctor`.")
    return exit_codes.OK


def _create(path: Path, text: str) -> None:
    make_private_folder(path.absolute().parent)
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    except FileExistsError:
        fix = "It was left as it is. `gpufleet init --dry-run` prints what would be written."
        raise FleetError(f"{path} already exists", fix) from None
    try:
        with os.fdopen(descriptor, "w", encoding="utf-8") as file:
            file.write(text)
    except OSError:
        path.unlink()  # Half a config would be read, and would block the next try.
        raise


def _providers(plugins: Plugins, found: Sequence[Chosen], proposed: Sequence[Chosen]) -> Iterator[str]:
    yield "## With this key, exactly these providers are used; without it, they are discovered at each run."
    yield "providers:" if found else "# providers:"
    names: set[str] = set()
    types: set[str] = set()
    for one in (*found, *proposed):
        name = _short(one.name)
        while name in names:
            name += "-2"
        names.add(name)
        settings = one.settings or Settings()
        entry = dump_yaml({name: {"type": one.type, **_changed(settings)}})
        if one.type not in types:
            types.add(one.type)
            yield from _note(f"Settings of {one.type}: {', '.join(settings.__struct_encode_fields__)}.")
        yield textwrap.indent(entry, "  " if one in found else "#   ", lambda line: True)
    for type_name, place in plugins.places_searched().items():
        if type_name not in types:
            yield from _note(f"No {type_name} found. Looked for {place}.")
    yield ""


def _short(name: str) -> str:
    """A name that the config accepts: `prod` for `arn:aws:eks:us-east-1:1:cluster/prod`."""
    return re.sub(r"[^\w.@-]+", "-", name.rstrip("/").rpartition("/")[2]).strip("-") or "provider"


def _changed(settings: Settings) -> Any:
    """What differs from the defaults, as plain data. Secrets are never written."""
    changed = {}
    for field in msgspec.structs.fields(settings):
        value = getattr(settings, field.name)
        default = field.default_factory() if callable(field.default_factory) else field.default
        if value != default and not isinstance(value, Secret):
            changed[field.encode_name] = value
    return msgspec.json.decode(msgspec.json.encode(changed, enc_hook=str))


def _note(text: str) -> list[str]:
    return textwrap.wrap(plain(text), _COMMENT_WIDTH, initial_indent="  ## ", subsequent_indent="  ## ")
