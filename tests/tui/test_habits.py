"""What a k9s user types, and keys that do not apply."""

import pytest

from gpufleet.fleet.opening import Options, open_fleet
from tests.support.dashboard import dashboard


@pytest.mark.parametrize(
    ("typed", "shown", "hidden"),
    [
        (":pods", "pretrain-34b", "CARDS"),
        (":nodes", "h100-01", "Commands"),
        (":ns vision", "video-vae", "pretrain-34b"),
        (":pods -n vision", "video-vae", "pretrain-34b"),
        (":deploy", "chat-70b", "pretrain-34b"),
        (":quota", "BORROWED", "h100-01"),
        (":svc", "use kubectl or k9s", "Commands"),
        ("4/video|chat", "chat-70b", "pretrain-34b"),
    ],
)
@pytest.mark.slow
async def test_it_works_or_says_what_does(typed, shown, hidden):
    async with dashboard(open_fleet(Options(demo=True))) as user:
        await user.press(*("space" if key == " " else key for key in typed), "enter")
        await user.until(lambda: shown in user.text and hidden not in user.text)


@pytest.mark.parametrize(
    ("row", "key", "why"),
    [
        ("4/pretrain-34b", "o", "it is a job, and that takes a node"),
        ("4/sft-70b", "s", "sft-70b offers no shell now: it is queued"),
        ("2/name:h100-01", "u", "h100-01 is not cordoned"),
        ("2/name:h100-01", "x", "h100-01"),
        ("2/nothing-has-this-name", "l", "No row is selected"),
    ],
)
@pytest.mark.slow
async def test_a_key_that_does_not_apply_says_why_until_the_next(row, key, why):
    async with dashboard(open_fleet(Options(demo=True))) as user:
        await user.press(*row, "enter", key)
        await user.until(lambda: why in " ".join(user.lines[-3:-1]))
        await user.press("k")
        await user.until(lambda: why not in " ".join(user.lines[-3:-1]))


async def test_under_read_only_a_key_says_so():
    async with dashboard(open_fleet(Options(demo=True, read_only=True)), view="nodes") as user:
        await user.press("D")
        await user.sees("not under --read-only")


@pytest.mark.parametrize("view", ["nodes", "gpus", "jobs", "problems", "queues"])
async def test_the_provider_stays_on_screen_at_80_columns(view):
    async with dashboard(open_fleet(Options(demo=True)), size=(80, 24), view=view) as user:
        await user.sees("PROVIDER")


@pytest.mark.slow
async def test_marked_nodes_are_cordoned_together():
    async with dashboard(open_fleet(Options(demo=True)), (180, 30), view="nodes") as user:
        await user.press(*"/name:l40s-*", "enter", "space", "j", "space", "o")
        await user.sees("Why cordon l40s-01, l40s-02?")
        await user.press(*"rack", "enter")
        await user.sees("Cordon 2 nodes?")
        await user.press("y")
        await user.until(lambda: user.text.count("cordoned: rack") == 2)
        await user.press("escape")
        await user.until(lambda: "o cordon" in user.footer and "u uncordon" in user.footer)
        assert user.footer.index("u uncordon") < user.footer.index("o cordon")
