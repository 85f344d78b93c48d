import subprocess
import sys
import traceback
from contextlib import suppress
from pathlib import Path

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gpufleet.documents import Source, dump_yaml, parse_yaml
from gpufleet.errors import UsageError

seeded = settings(derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))


def parse(text):
    return parse_yaml(text, Source("f.yaml", Path()))


@pytest.fixture(params=["libyaml", "python"])
def either_parser(request, monkeypatch):
    if request.param == "python":
        monkeypatch.setattr(yaml, "__with_libyaml__", False)


def test_values_know_their_lines(either_parser):
    inner = parse("# note\na:\n  b: 1\n  c:\n    - x\n    - y\n").entries()["a"].entries()
    assert [inner["b"].where, inner["c"].where] == ["f.yaml:3", "f.yaml:4"]
    assert [item.line for item in inner["c"].items()] == [5, 6]


@pytest.mark.parametrize("text", ["0123", "no", "1.10", "1e3", "12:30", "2026-01-01", ".inf", "+1"])
def test_data_keeps_as_text_what_a_number_or_boolean_would_change(either_parser, text):
    assert parse(f"value: {text}").data() == {"value": text}


def test_data_has_plain_numbers_booleans_nulls_and_file_modes(either_parser):
    document = parse("[7, -0.5, True, ~, '7', !!str 8, 'null', {defaultMode: 0644}]")
    assert repr(document.data()) == repr([7, -0.5, True, None, "7", "8", "null", {"defaultMode": 420}])


def test_own_keys_win_over_merged_ones_and_earlier_merges_over_later(either_parser):
    document = parse("a: &a {x: 1, y: 1}\nb: &b {y: 2, z: 2}\nc: {x: 3, <<: [*a, *b]}")
    assert document.data()["c"] == {"x": 3, "y": 1, "z": 2}


def test_an_invisible_space_after_a_value_is_dropped():
    assert parse("namespace: ml\xa0").data() == {"namespace": "ml"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: 1\nb: 2\na: 3", "f.yaml:3: `a` is already set on line 1"),
        ("a:\n\tb: 1", "f.yaml:2: .*spaces, not tabs"),
        ("a: 1\nb: [1,\n", "f.yaml:2: this is not valid YAML"),
        ("a: 1\n---\nb: 1", "f.yaml:3: a second YAML document"),
        ("a: &a [*a]", "f.yaml:1: .*has no anchor"),
        ("a: !!python/name:print", "f.yaml:1: .*YAML tag"),
        ("a: {{ value }}", "f.yaml:1: a key must be text"),
        ("a: 1\nb: \x1b[0m", r"f.yaml:2: .*U\+001B"),
        ("```yaml\na: 1\n```", "f.yaml:1: .*Remove the ```"),
        ("a:\xa0\n  b: 1", "Line 1 has a no-break"),
        ("a:\n\xa0\xa0b: 1", "f.yaml:2: this key has a no-break"),
        ("a: “prod”", "f.yaml:1: these quotes are curly"),
        ('a: "\\U99999999"', "f.yaml.* not valid YAML"),
    ],
)
def test_a_mistake_gets_its_line_and_cause(either_parser, text, message):
    with pytest.raises(UsageError, match=message):
        parse(text)


@pytest.mark.parametrize(
    "form", ["k: *{}", "k: !{}", "k: '{}", "k: {}: x", "k: @{}", "k: {0}\nk: {0}", "k: !{}!a b"]
)
def test_errors_never_quote_a_value(either_parser, form):
    value = "planted-value"
    with pytest.raises(UsageError) as caught:
        parse(form.format(value))
    assert value not in "".join(traceback.format_exception(caught.value))


def test_a_value_is_not_in_its_repr():
    assert "planted" not in repr(parse("key: planted").entries())


def doubling_aliases(first, levels):
    return "\n".join([f"a0: &a0 {first}", *(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]" for n in range(levels))])


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a cap on memory")
@pytest.mark.parametrize(
    ("text", "message"),
    [
        pytest.param("[" * 2_000_000, "nest", id="brackets"),
        pytest.param("- " * 1_000_000 + "x", "deeper than the limit", id="dashes"),
        pytest.param(
            "a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(99)),
            "deeper than the limit",
            id="depth-by-aliases",
        ),
        pytest.param(doubling_aliases("x", 60), "aliases expanded", id="many-aliases"),
        pytest.param(doubling_aliases("x" * 1_000_000, 12), "aliases expanded", id="long-aliases"),
        pytest.param("[" + "1," * 1_000_000 + "]", "100,000 keys and values", id="many-values"),
        pytest.param("#" * 5_000_000, "limit of 4 MiB", id="size"),
    ],
)
def test_past_a_limit_a_file_is_refused_within_a_memory_cap(tmp_path, text, message):
    (tmp_path / "f.yaml").write_text(text)
    program = """
import pathlib, resource, sys
resource.setrlimit(resource.RLIMIT_AS, (200 << 20, 200 << 20))
from gpufleet import documents, errors
try:
    documents.load_yaml(pathlib.Path(sys.argv[1]), "file").data()
except errors.UsageError as error:
    print(error)
"""
    assert message in subprocess.check_output([sys.executable, "-c", program, tmp_path / "f.yaml"], text=True)


def test_yaml_is_not_imported_until_a_file_is_read():
    program = "import sys, gpufleet.config; print('yaml' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"


TEXT = st.text(max_size=12) | st.sampled_from(
    ["no", "0644", "-0.5", "tRue", "~", "<<", "“a”", "\xa0a", "a\n b\n\n"]
)
SCALARS = TEXT | st.none() | st.booleans() | st.integers(-(10**18), 10**18) | st.just(0.25)
DATA = st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner), max_leaves=12)


@seeded
@given(st.dictionaries(TEXT, DATA, max_size=4))
def test_what_is_written_reads_back_the_same(data):
    assert parse(dump_yaml(data)).data() == data


PIECES = [*"[]{}:,-#'\"|>?!%\n\t ", ": ", "- ", "\n  ", "a", "&a ", "*a", "<<: ", "---\n", "\\u", "\ud800"]


@settings(seeded, max_examples=500)
@given(st.lists(st.sampled_from(PIECES), max_size=20).map("".join))
def test_any_text_gives_data_or_a_usage_error(text):
    with suppress(UsageError):
        data = [parse(text).data()]
        assert parse(dump_yaml(data)).data() == data
