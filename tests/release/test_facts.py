"""Everything that was released is still there. `record.py` says where the expected lines come from."""

import pytest

from tests.release.facts import HERE, TOPICS


@pytest.mark.parametrize("topic", TOPICS)
def test_nothing_released_is_lost(topic, run, acme, monkeypatch):
    released = (HERE / "expected" / f"{topic}.txt").read_text().splitlines()
    lost = sorted(set(released) - set(TOPICS[topic](run, acme, monkeypatch)))
    assert released
    assert not lost, "No longer true:\n" + "\n".join(lost)
