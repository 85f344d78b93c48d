import time

import pytest

from gpufleet.deadline import Deadline
from gpufleet.errors import TimedOut


@pytest.mark.parametrize(("seconds", "shown"), [(0.25, "0.25s"), (29.9996, "30s"), (2700, "2700s")])
def test_a_time_limit_is_told_in_plain_figures(monkeypatch, seconds, shown):
    deadline, later = Deadline(seconds), time.monotonic() + seconds + 1
    with monkeypatch.context() as patch:
        patch.setattr(time, "monotonic", lambda: later)
        with pytest.raises(TimedOut, match=f"after {shown} waiting"):
            deadline.check()
