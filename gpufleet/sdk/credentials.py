"""The settings that every cloud takes, and where its API key is found. It is quick to import."""

import os
import re
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar
from urllib.parse import urlsplit

from gpufleet.errors import FleetError, ProviderError, UsageError
from gpufleet.sdk.files import read_text
from gpufleet.sdk.plugin import Settings
from gpufleet.secret import Secret

__all__ = ["CloudSettings", "KeyPlaces"]

_VARIABLE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_KEY_LIKE = re.compile(r"(?=[A-Za-z]*[0-9])[A-Za-z0-9]{24}")
_ASSIGNMENT = re.compile(r"(\w+)=(?!=)(.*)", re.DOTALL)
_HEADER_VALUE = re.compile(r"[!-~]{1,4096}")


class CloudSettings(Settings, frozen=True, kw_only=True):
    api_key_env: str | None = None
    api_key_file: Path | None = None
    base_url: str | None = None
    requests_per_second: float | None = None
    ssh_key: Path | None = None

    def __post_init__(self) -> None:
        if self.api_key_env and self.api_key_file:
            raise UsageError("Both api_key_env and api_key_file are set", "Keep one.")
        # Later errors print these settings, so a key that was pasted into one is refused here.
        if self.api_key_env is not None and not _names_a_variable(self.api_key_env):
            raise UsageError("api_key_env is not a variable's name", "Give the name, not the key itself.")
        if self.api_key_file and not _names_a_file(self.api_key_file):
            raise UsageError("api_key_file is not a file's name", "Give the name, not the key itself.")
        if self.base_url is not None and not _is_base_url(self.base_url):
            raise UsageError(
                "base_url is not the address of an API",
                "Write it as https://host/path, with no login or query.",
            )
        if self.requests_per_second is not None and not 0 < self.requests_per_second < float("inf"):
            raise UsageError("requests_per_second must be a number above 0")


CloudSettingsT = TypeVar("CloudSettingsT", bound=CloudSettings)


def _names_a_variable(text: str) -> bool:
    return bool(_VARIABLE_NAME.fullmatch(text)) and (text in os.environ or not _KEY_LIKE.search(text))


def _names_a_file(path: Path) -> bool:
    return os.path.lexists(path) or not _KEY_LIKE.search(path.name)


def _is_base_url(text: str) -> bool:
    try:
        url = urlsplit(text)
        has_address = bool(url.hostname) and url.port != 0
    except ValueError:
        return False
    has_extras = url.username or url.password or url.query or url.fragment
    return has_address and url.scheme in ("http", "https") and not has_extras and not re.search(r"\s", text)


class ApiKey(NamedTuple):
    secret: Secret
    source: str  # the variable or file, for messages


@dataclass(frozen=True, kw_only=True)
class KeyPlaces:
    """Where a vendor's own tools keep the key."""

    variables: tuple[str, ...]
    file: str
    parse: Callable[[str], str | None] | None = None  # finds the key in a format of the vendor's own
    older_files: tuple[str, ...] = ()

    def __str__(self) -> str:
        return " or ".join([*(f"${name}" for name in self.variables), self.file, *self.older_files])

    def discover(self, name: str, settings: CloudSettingsT) -> Mapping[str, CloudSettingsT]:
        """One provider if there is a key. A damaged one counts, so that the user hears of it."""
        try:
            return {name: settings} if self._usual() else {}
        except FleetError:
            return {name: settings}

    def find(self, settings: CloudSettings) -> ApiKey:
        """A place that the settings name is the only one tried: any other could be another account."""
        if settings.api_key_env:
            key, places = _from_variable(settings.api_key_env), f"${settings.api_key_env}"
        elif settings.api_key_file:
            key = self._from_file(settings.api_key_file.expanduser())
            places = str(settings.api_key_file)
        else:
            key, places = self._usual(), str(self)
        if key is None:
            raise ProviderError(
                f"There is no API key in {places}",
                f"Put it there, or name its place with api_key_env or api_key_file in the config. "
                f"{self._forms}",
            )
        return key

    def _usual(self) -> ApiKey | None:
        for name in self.variables:
            if key := _from_variable(name):
                return key
        config = os.environ.get("XDG_CONFIG_HOME") or "~/.config"
        paths = (
            Path(it.replace("~/.config", config, 1)).expanduser() for it in (self.file, *self.older_files)
        )
        return next((self._from_file(path) for path in paths if os.path.lexists(path)), None)

    @property
    def _forms(self) -> str:
        return f"A file holds the key alone, or as {(*self.variables, 'api_key')[0]}=KEY."

    def _from_file(self, path: Path) -> ApiKey | None:
        try:
            return _checked(self._key_in(read_text(path, "API key file")), str(path))
        except UsageError as error:
            raise ProviderError(error.cause, error.fix) from None
        except ValueError:  # A parser's own message could quote the key.
            raise ProviderError(f"{path} holds no API key that can be read", self._forms) from None

    def _key_in(self, text: str) -> str | None:
        """Another variable's value is never taken: that would send some other secret to the vendor."""
        damage = None
        try:
            if self.parse and (key := self.parse(text)):
                return key
        except ValueError as error:
            damage = error
        # Which section of a vendor's own format counts is for its parser to say.
        if not (self.parse and re.search(r"(?m)^\s*\[", text)):
            key = _key_in_lines(text, self.variables)
            if key is not None:
                return key
        if damage:
            raise damage
        return None


def _key_in_lines(text: str, variables: tuple[str, ...]) -> str | None:
    """The key in `NAME=value` lines, as in .env, shell and INI files, or the key on its own."""
    words: list[str] = []
    damaged = False
    for line in text.splitlines():
        line = re.sub(r";?(^|\s+)#.*|^\s*\[.*|;(\s*export\s+\w+)?\s*$", "", line)  # comments and sections
        line = re.sub(rf"^\s*({'|'.join(variables)})\s*:", r"\1=", line)  # as in YAML
        line = re.sub(r"^\s*(?:(?:export|set|declare -x)\s+|\$env:)?(\w+)\s*=\s*", r"\1=", line)
        try:
            parts = shlex.split(line)
        except ValueError:
            damaged = True
        else:
            words += parts if all(map(_ASSIGNMENT.fullmatch, parts)) else [" ".join(parts)]
    pairs = [(match[1], match[2]) for match in map(_ASSIGNMENT.fullmatch, words) if match]
    # The first `api_key` counts, as for Lambda's tools, and the last of a variable, as in a shell.
    values = [value for name, value in pairs if name in ("api_key", "apikey")]
    values += [value for variable in variables for name, value in pairs[::-1] if name == variable][:1]
    values += [value for name, value in pairs if len(words) == 1 and name == "API_KEY"]
    if values and not values[0].startswith(("$", "`")):
        return values[0]
    if values or damaged:
        raise ValueError
    return None if any(value for _, value in pairs) else " ".join(words)  # Base64 may end in `=`.


def _from_variable(name: str) -> ApiKey | None:
    return _checked(os.environ.get(name), f"${name}")


def _checked(value: str | None, source: str) -> ApiKey | None:
    secret = Secret((value or "").strip())
    if not secret.reveal():
        return None
    if not _HEADER_VALUE.fullmatch(secret.reveal()):
        raise ProviderError(
            f"The API key in {source} has spaces or characters that no key has", "Copy it again, alone."
        )
    return ApiKey(secret, source)
