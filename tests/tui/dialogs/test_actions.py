import math
import threading
from datetime import timedelta

import pytest

from gpufleet.errors import ProviderError, RateLimited, Rejected
from gpufleet.fleet.actions import account_queue
from gpufleet.fleet.opening import Options, open_fleet
from gpufleet.model import Node, cards
from gpufleet.tui.dialogs.actions import act, edit_lease
from gpufleet.tui.dialogs.dialog import alert
from tests.support.dashboard import Scripted, dashboard, fleet_of


def rented(name):
    return Node(
        provider="prod",
        key=name,
        name=name,
        rented=True,
        cards=cards(used=8),
        cost_per_hour=40,
        actions=frozenset({"terminate"}),
    )


def ask(user, action, *arguments):
    user.app.call_later(action, user.app, user.app.fleet, *arguments)


def row(user, target_id):
    return user.app.fleet.snapshot().find(target_id)


@pytest.mark.parametrize("key", ["enter", "escape", "n", "q"])
async def test_only_y_confirms_a_teardown(folders, key):
    provider, confirmed = Scripted([machine := rented("[red]box[/data]")]), []
    async with dashboard(fleet_of(provider, folders), (80, 24)) as user:
        ask(user, act, "terminate", [machine], lambda: confirmed.append(True))
        await user.sees("Tear down [red]box[/data]?")
        assert "$40.00/h, $960.00/day" in user.text
        await user.press("x", "space", key)
        await user.no_longer_sees("Tear down")
        assert (provider.terminated, confirmed) == ([], [])

        ask(user, act, "terminate", [machine], lambda: confirmed.append(True))
        await user.sees("Tear down")
        await user.press("y")
        await user.sees("[red]box[/data] is gone.")
        assert (provider.terminated, confirmed) == ([machine.name], [True])


async def test_a_long_confirmation_scrolls_and_keeps_its_keys_in_sight(folders):
    machines = [rented(f"box-{number}") for number in range(20)]
    async with dashboard(fleet_of(Scripted(machines), folders), (60, 15)) as user:
        ask(user, act, "terminate", machines, lambda: None)
        await user.sees("Tear down 20 machines?")
        await user.sees("↑↓ more")
        await user.press("end")
        await user.sees("box-19")
        assert "y tear down" in user.text


@pytest.mark.parametrize(
    ("error", "heading"),
    [(ProviderError("link lost"), "Teardown unconfirmed"), (Rejected("forbidden"), "Teardown refused")],
)
@pytest.mark.slow
async def test_a_teardown_that_did_not_happen_stays_on_screen(folders, monkeypatch, error, heading):
    def fail(target, deadline):
        raise error

    monkeypatch.setattr(account_queue, "CONFIRM_SECONDS", 2)
    provider = Scripted([machine := rented("box")])
    provider.terminate = fail
    async with dashboard(fleet_of(provider, folders)) as user:
        ask(user, act, "terminate", [machine], lambda: None)
        await user.sees("Tear down box?")
        await user.press("y")
        await user.sees(heading)
        await user.press("y", "2")
        assert heading in user.text


@pytest.mark.slow
async def test_a_teardown_of_many_shows_how_far_it_is_and_can_be_cancelled(folders):
    def terminate(target, deadline):
        if len(provider.terminated) == 5:
            raise RateLimited("Too many requests")
        return Scripted.terminate(provider, target, deadline)

    provider = Scripted(machines := [rented(f"box-{number}") for number in range(30)])
    provider.terminate = terminate
    async with dashboard(fleet_of(provider, folders), (80, 24)) as user:
        ask(user, act, "terminate", machines)
        await user.sees("Tear down 30 machines?")
        await user.press("y")
        await user.sees("5 asked, 25 not yet asked")
        await user.press("escape")
        await user.sees("The teardown of 30 is under way")
        await user.press("ctrl+t", "c")
        await user.sees("Of 30: 5 asked, 25 not yet asked.")
        await user.until(lambda: not user.app.fleet.store.journal.ledger.teardowns)
    assert len(provider.nodes) == 25


@pytest.mark.slow
async def test_a_lease_is_corrected_confirmed_and_extended(folders):
    async with dashboard(fleet_of(Scripted([machine := rented("box")]), folders)) as user:
        ask(user, edit_lease, machine)
        await user.sees("Lease of box")
        await user.press("2", "enter")
        await user.sees("'2' is not a duration")
        await user.press("h", "enter")
        await user.sees("Tear down box in 2h?")
        assert row(user, machine.id).lease_expires_at is None
        await user.press("y")
        await user.sees("The lease of box ends in 2h.")

        first_end = row(user, machine.id).lease_expires_at
        ask(user, edit_lease, row(user, machine.id))
        await user.sees("It ends in")
        await user.press(*"+5h", "enter")
        await user.sees("Tear down box in")
        await user.press("y")
        await user.until(lambda: row(user, machine.id).lease_expires_at > first_end + timedelta(hours=4.9))


@pytest.mark.slow
async def test_starting_shows_the_price_first_and_stopping_what_still_bills():
    async with dashboard(open_fleet(Options(demo=True, providers=["podbay"]))) as user:
        for action, name, notice, status in [
            ("start", "old-render", "Once it runs: $0.60/h", "ready"),
            ("stop", "lora-tuner", "still bills $0.04/h", "stopped"),
        ]:
            ask(user, act, action, [row(user, f"podbay/node/{name}")])
            await user.sees(notice)
            await user.press("y")
            await user.until(
                lambda name=name, status=status: row(user, f"podbay/node/{name}").status == status
            )


@pytest.mark.parametrize(
    ("keys", "question"),
    [
        (["x"], "Tear down box?"),
        (["e", *"1h", "enter"], "Tear down box in 1h?"),
        ([*":tear", "enter"], "Tear down box?"),
    ],
    ids=["teardown", "lease", "palette"],
)
async def test_keys_typed_before_a_confirmation_shows_do_not_answer_it(folders, keys, question):
    provider = Scripted([rented("box"), rented("other")])
    async with dashboard(fleet_of(provider, folders), view="nodes") as user:
        user.type_ahead(*"/box", "enter", *keys, *"yyq")
        await user.sees(question)
        await user.press("j")
        assert question in user.text
        assert (provider.terminated, user.app.return_code) == ([], None)


class SlowNotes(Scripted):
    def __init__(self):
        super().__init__([rented("box"), rented("other")])
        self.answer, self.notes_failure = threading.Event(), None

    def teardown_notes(self, target):
        assert threading.current_thread() is not threading.main_thread()
        self.answer.wait()
        if self.notes_failure:
            raise self.notes_failure
        return ["Its disk is lost."]


@pytest.fixture
def slow():
    provider = SlowNotes()
    yield provider
    provider.answer.set()


@pytest.mark.parametrize("keys", [["x"], ["e", "enter"]], ids=["teardown", "lease"])
async def test_slow_notes_neither_freeze_the_screen_nor_let_keys_through(folders, slow, keys):
    async with dashboard(fleet_of(slow, folders), view="nodes") as user:
        user.type_ahead(*keys, *"yjxy")
        await user.sees("Asking prod about the")
        await user.press("y", "escape")
        await user.no_longer_sees("Asking prod")
        await user.press(*keys)
        await user.sees("Asking prod about the")
        slow.answer.set()
        await user.sees("Its disk is lost.")
        assert "Tear down box" in user.text
        assert len(user.app.screen_stack) == 2
        assert (slow.terminated, row(user, "prod/node/box").lease_expires_at) == ([], None)


async def test_notes_that_arrive_under_an_alert_are_shown_after_it(folders, slow):
    async with dashboard(fleet_of(slow, folders), view="nodes") as user:
        await user.press("x")
        await user.sees("Asking prod")
        user.app.call_later(alert, user.app, "Something failed", "why")
        await user.sees("Something failed")
        slow.answer.set()
        await user.until(lambda: all(it.name != "confirmation" for it in threading.enumerate()))
        await user.press("j", "escape")
        await user.sees("Tear down box?")


async def test_slow_notes_that_fail_end_the_wait_with_the_reason(folders, slow):
    async with dashboard(fleet_of(slow, folders), view="nodes") as user:
        await user.press("x")
        await user.sees("Asking prod")
        slow.notes_failure = Rejected("no notes today")
        slow.answer.set()
        await user.sees("no notes today")
        await user.no_longer_sees("Asking prod")


async def test_a_key_meant_for_an_alert_does_not_answer_the_confirmation_under_it(folders):
    provider = Scripted([rented("box")])
    async with dashboard(fleet_of(provider, folders), view="nodes") as user:
        await user.press("x")
        await user.sees("Tear down box?")
        user.app.call_later(alert, user.app, "Something failed", "[/why]")
        await user.sees("[/why]")
        user.type_ahead("enter", "y")
        await user.no_longer_sees("Something failed")
        await user.press("j")
        assert "Tear down box?" in user.text
        assert provider.terminated == []


async def test_the_first_frame_that_lets_y_through_shows_the_whole_question(folders):
    async with dashboard(fleet_of(Scripted([rented("box")]), folders), view="nodes") as user:
        frames = []
        user.app.post_display_hook = lambda: frames.append(
            (getattr(user.app.screen, "displayed_at", math.inf), user.text)
        )
        await user.press("x")
        await user.sees("Tear down box?")
        first = next(text for displayed_at, text in frames if displayed_at < math.inf)
        assert all(text in first for text in ("Tear down box?", "$960.00/day", "y tear down"))
