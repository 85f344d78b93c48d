"""Whatever follows the changes must equal what a walk over all rows gives."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpufleet.model import Overlay, Rows
from tests.support.rows import node

# Edits come in runs, so that some steps are large enough to make a new base.
RUNS = st.tuples(st.integers(0, 150), st.sampled_from([1, 1, 2, 120]), st.none() | st.integers(0, 3))
STEPS = st.lists(st.tuples(st.lists(RUNS, max_size=3), st.booleans()), max_size=10)


def edits_of(runs):
    made = [
        (node(str(n), free=free or 0), free) for start, size, free in runs for n in range(start, start + size)
    ]
    return {row.id: None if free is None else row for row, free in made}


def free(row):
    return row.counts.free


def racks(row):
    return [f"rack{n}" for n in range(free(row))]


def assert_same(rows, plain):
    assert (len(rows), {row.id: row for row in rows}) == (len(plain), plain)
    assert {row.id for row in rows.where(free)} == {row.id for row in plain.values() if free(row)}
    assert rows.where(free).tally(free) == Counter(filter(None, map(free, plain.values())))
    members = {(rack, id(row)) for row in plain.values() for rack in racks(row)}
    assert {(rack, id(row)) for rack, group in rows.grouped(racks).items() for row in group} == members
    assert all(rows.grouped(racks).values())


@settings(deadline=None)
@given(STEPS)
def test_every_version_equals_a_plain_dict_however_late_it_is_read(steps):
    versions = [(Rows(), {})]
    for runs, read_now in steps:
        (rows, plain), edits = versions[-1], edits_of(runs)
        versions.append((rows.updated(edits), {key: row for key, row in (plain | edits).items() if row}))
        if read_now:
            assert_same(*versions[-1])
    for rows, plain in reversed(versions):
        assert_same(rows, plain)
        for earlier, before in versions:
            changed = {key for key in before | plain if before.get(key) is not plain.get(key)}
            assert sorted((old or new).id for old, new in rows.changes_since(earlier)) == sorted(changed)


def test_a_change_visits_only_its_own_row():
    visited = []

    def keep(row):
        visited.append(row.name)
        return True

    rows = Rows(node(str(n)) for n in range(1000))
    rows.where(keep)
    for n in range(500):
        visited.clear()
        rows = rows.updated({node(str(n)).id: node(str(n), free=1)})
        assert (len(rows.where(keep)), visited) == (1000, [str(n)])


@pytest.mark.parametrize("sparse", [False, True])
def test_an_overlay_keeps_unchanged_rows_and_lifts_what_no_longer_applies(sparse):
    overlay, one, other = Overlay(sparse=sparse), node("one"), node("other", provider="lab")
    parts = {"prod": Rows([one]), "lab": Rows([other])}

    def noted(*ids):
        return overlay.apply(dict(parts), lambda row: {"reason": "noted"} if row.id in ids else {}, ids)

    first = noted(one.id)
    assert [row.reason for row in first] == ["noted", None]
    assert noted(one.id) is first
    assert list(noted()) == [one, other]
    parts["lab"] = Rows()
    assert list(noted(other.id)) == [one]
