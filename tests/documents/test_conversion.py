from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import pytest

from gpufleet.documents import Seconds, Source, convert, parse_yaml
from gpufleet.errors import UsageError
from gpufleet.secret import Secret


class Host(msgspec.Struct, frozen=True):
    address: str
    port: Annotated[int, msgspec.Meta(le=65535)] = 22


class Sample(msgspec.Struct, frozen=True, kw_only=True):
    namespace: str | None = None
    verify: bool = True
    tier: Literal["secure", "community"] = "secure"
    key_file: Path | None = None
    token: Secret | None = None
    rates: Mapping[str, float] = {}
    hosts: tuple[str | Host, ...] = ()
    timeout: Seconds = msgspec.field(default=5, name="wait")
    extra: Any = None

    def __post_init__(self):
        if self.token and self.key_file:
            raise UsageError("token cannot go with a key file", "Keep one.")


def read(text):
    return convert(parse_yaml(text, Source("f.yaml", Path("/etc"))), Sample)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", Sample()),
        ("verify:\nhosts:", Sample()),
        ("namespace: 0123", Sample(namespace="0123")),
        ("namespace: no", Sample(namespace="no")),
        ("verify: No", Sample(verify=False)),
        ("tier: ' Community'", Sample(tier="community")),
        ("key_file: keys/a", Sample(key_file=Path("/etc/keys/a"))),
        ("token: 12345", Sample(token=Secret("12345"))),
        (
            "rates: {H100: $2.10, 4090: 1, B200: '$1,200.50'}",
            Sample(rates={"H100": 2.1, "4090": 1, "B200": 1200.5}),
        ),
        ("hosts: gpu-[01,03]", Sample(hosts=("gpu-[01,03]",))),
        ("hosts: [a, {address: b, port: 022}]", Sample(hosts=("a", Host("b", 22)))),
        ("wait: 1h30m", Sample(timeout=5400)),
        ("extra: {a: [1, 'x', true]}", Sample(extra={"a": [1, "x", True]})),
    ],
)
def test_a_value_is_read_as_its_field_needs(text, expected):
    assert read(text) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("verify: on\nnamspace: ml", "f.yaml:2: unknown key `namspace`. Did you mean `namespace`?"),
        ("VERIFY: on", "Did you mean `verify`?"),
        ("colour: red", "Use one of: extra, hosts, key_file"),
        ("hosts:\n- address: a\n  prot: 1", "f.yaml:3: unknown key `prot`. Did you mean `port`?"),
        ("hosts:\n- port: 1", "f.yaml:2: `hosts` needs the key `address`"),
        ("hosts: [{address: a, port: 70000}]", "`port` must be <= 65535"),
        ("hosts: [{address: a, port: 2.5}]", "`port` must be a whole number, not '2.5'"),
        ("hosts: a, b", "`hosts` must be a list. Put brackets around it"),
        ("rates:\n  H100: 2,10", "f.yaml:2: `H100` must be a number such as 2.10, not '2,10'"),
        ("rates: {H100: 2_10}", "must be a number"),
        ("rates: {H100: 1e999}", "must be a number"),
        ("rates: {H100: 2,10}", "`10` has no value"),
        ("rates: 2", "`rates` must be a mapping, not a single value"),
        ("namespace: [a]", "`namespace` must be a single value, not a list"),
        ("verify: maybe", "must be true or false"),
        ("tier: secur", "Did you mean `secure`?"),
        ("\nwait: 5", "f.yaml:2: '5' is not a duration"),
        ("key_file: a\ntoken: b", "f.yaml:2: token cannot go with a key file. Keep one."),
        ("{token:planted}", "unknown key `token:...`"),
    ],
)
def test_a_bad_value_gets_file_line_and_fix(text, message):
    with pytest.raises(UsageError) as caught:
        read(text)
    assert message in str(caught.value)
    assert str(caught.value).count("f.yaml:") == 1
