"""Reads a kubeconfig and the files that it names. No error quotes their content, which is secret."""

import base64
from pathlib import Path
from typing import Any

import yaml

from gpufleet.documents import read_text
from gpufleet.errors import ProviderError, UsageError

MAX_NESTING = 64


class _TextLoader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """A kubeconfig holds no numbers or dates, so `namespace: 0123` stays as it is written."""


for _tag in ("int", "float", "timestamp", "value"):
    _TextLoader.add_constructor(f"tag:yaml.org,2002:{_tag}", _TextLoader.construct_scalar)


def read_kubeconfig_file(file: Path) -> dict[str, Any]:
    text = read_named_file(file, "kubeconfig")
    try:
        _refuse_deep_nesting(text)
        document = yaml.load(text, _TextLoader)
    except (yaml.YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{file}:{mark.line + 1}" if mark else file
        raise ProviderError(f"{where}: not valid YAML", "Check it with `kubectl config view`.") from None
    if document is not None and not isinstance(document, dict):
        raise ProviderError(
            f"{file} is not a kubeconfig", "It should hold `clusters`, `users` and `contexts`."
        )
    return document or {}


def read_named_file(file: str | Path, what: str) -> str:
    try:
        return read_text(Path(file), what)
    except UsageError as error:
        raise ProviderError(error.cause, error.fix) from None


def read_pem(encoded: str, file: str, key: str) -> bytes:
    """The content of `<key>-data`, or else of the file in `<key>`; empty when there is neither."""
    if not encoded:
        return read_named_file(file, key).encode() if file else b""
    try:
        return base64.b64decode("".join(encoded.split()), validate=True)
    except ValueError:
        raise ProviderError(
            f"`{key}-data` in the kubeconfig is not base64", "Fetch the cluster's credentials again."
        ) from None


def _refuse_deep_nesting(text: str) -> None:
    """The C loader would overflow its stack."""
    depth = 0
    for event in yaml.parse(text, _TextLoader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_NESTING:
            raise yaml.MarkedYAMLError(problem_mark=event.start_mark)
