import json
from contextlib import suppress

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gpufleet.catalogs.gpus import known_names
from gpufleet.errors import UsageError
from gpufleet.model import GitSource, Task
from gpufleet.secret import redact
from gpufleet.tasks import request, resources
from gpufleet.tasks.request import LaunchRequest, Overrides, build_request, parse_request
from gpufleet.tasks.saving import dump_request

seeded = settings(derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))

TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=12).filter(
    lambda t: redact(t) == t
)
WORD = st.sampled_from(["a", "no", "0123", "1e3", "null", "k8s", "b/c", "é"])
AMOUNT = st.none() | st.floats(1e-3, 1e6)


@st.composite
def requests(draw):
    command = draw(st.lists(TEXT, max_size=3).map(tuple))
    script = st.none() | TEXT.filter(str.strip)
    shared = {
        "name": draw(st.sampled_from(["a", "007", "no"])),
        "nodes": draw(st.integers(1, 4)),
        "command": command,
        "setup": draw(script),
        "run": None if command else draw(script),
        "env": draw(st.dictionaries(st.sampled_from(["A", "no", "null"]), TEXT)),
        "workdir": draw(st.none() | st.builds(GitSource, url=WORD, ref=st.none() | WORD)),
        "lease_seconds": draw(st.none() | st.integers(1, 10**6)),
        "down": draw(st.booleans()),
        "tier": draw(st.none() | WORD),
    }
    alternative = st.builds(
        Task,
        **{field: st.just(value) for field, value in shared.items()},
        gpus=st.sampled_from([0.25, 1, 8]),
        gpu_model=st.none() | st.sampled_from(known_names()),
        **dict.fromkeys(["cpus", "memory_gib", "disk_gib"], AMOUNT),
        **dict.fromkeys(["infra", "region", "instance_type", "queue", "priority_class"], st.none() | WORD),
        image=st.sampled_from([None, "ubuntu", "docker:27"]),
        spot=st.booleans(),
        ports=st.lists(st.integers(1, 65535), unique=True, max_size=2).map(tuple),
        labels=st.dictionaries(WORD, TEXT, max_size=2),
    )
    tasks = draw(st.lists(alternative, min_size=1, max_size=3, unique_by=lambda task: task.gpu_model))
    return LaunchRequest(
        tasks=tuple(tasks), ordered=len(tasks) > 1 and draw(st.booleans()), max_price=draw(AMOUNT)
    )


@seeded
@given(requests())
def test_any_saved_request_loads_back_the_same(asked):
    loaded = parse_request(dump_request(asked), Overrides())
    assert (loaded.tasks, loaded.ordered, loaded.max_price) == (asked.tasks, asked.ordered, asked.max_price)


TYPED = st.text("H10:,.x8GB+-/{}[]$*= e", max_size=8) | TEXT
KEYS = st.sampled_from([*resources.HONOURED, "any_of", "ordered", "url", "gpufleet", "lease", "kubernetes"])
VALUES = st.recursive(
    TYPED | st.none() | st.integers() | st.booleans(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=2),
    max_leaves=4,
)


@settings(seeded, max_examples=300)
@given(st.sampled_from(request.HONOURED), KEYS, VALUES)
def test_any_value_in_any_field_gives_a_request_or_a_usage_error(field, key, value):
    for document in ({field: value}, {"resources": {key: value}}):
        with suppress(UsageError):
            assert parse_request(json.dumps(document), Overrides()).tasks


@settings(seeded, max_examples=300)
@given(st.sampled_from(["name", "gpus", "nodes", "image", "provider", "max_price", "lease", "run"]), TYPED)
def test_anything_typed_into_the_form_is_refused_or_can_be_saved(field, text):
    try:
        asked = build_request(None, Overrides(**{field: text}))
    except UsageError:
        return
    assert parse_request(dump_request(asked), Overrides()).tasks == asked.tasks
