"""What a watcher tells, round by round on the test's clock."""

import json
import math
import sys

import pytest

from gpufleet.cli.watch import watcher_of
from gpufleet.config import Channel, Config
from gpufleet.errors import FleetError
from gpufleet.fleet.fleet import Fleet
from gpufleet.fleet.team.delivery import Sender
from gpufleet.fleet.team.watch import ROUND_SECONDS
from gpufleet.plugins import Chosen
from gpufleet.sdk.plugin import Settings
from tests.fakes.webhook import TOKEN
from tests.support.command import write_config
from tests.support.dashboard import Scripted
from tests.support.renting import soon
from tests.support.rows import node

HOOK = Channel(webhook_env="HOOK")


class Watcher:
    def __init__(self, folders, clock, channel):
        self.provider, self.notices = Scripted(), []
        self._folders, self._clock, self._channel = folders, clock, channel
        self._start()

    def restart(self):
        self.watch.resign()
        self.fleet.close()
        self._start()

    def _start(self):
        chosen = [Chosen("prod", "scripted", None, Settings(), lambda _: self.provider)]
        config = Config(alerts=(self._channel,))
        self.fleet = Fleet(chosen, config, self._folders, limited=True, clock=self._clock)
        self.fleet.on_notice = lambda notice: self.notices.append(notice.message)
        self.watch = watcher_of(self.fleet)

    def runs_for(self, seconds, *, step=ROUND_SECONDS, delivers=True):
        for _ in range(seconds // step):
            self.watch.step(self.fleet.collect(120))
            while delivers and self.watch.deliver(Sender(self._channel), soon()):
                pass
            self._clock.skip(seconds=step)

    def set_down(self, *names):
        self.provider.nodes = [node("well"), *(node(it, status="down") for it in names)]


@pytest.fixture
def watching(folders, clock, webhook):
    made = []
    yield lambda channel=HOOK: made.append(Watcher(folders, clock, channel)) or made[-1]
    for one in made:
        one.fleet.close()


@pytest.fixture
def watcher(watching):
    return watching()


@pytest.mark.parametrize("restarts", [False, True])
def test_a_problem_is_told_once_within_a_minute_and_its_end_within_three(watcher, webhook, restarts):
    watcher.set_down("n1")
    for _ in range(6):
        watcher.runs_for(10)
        restarts and watcher.restart()
    assert webhook.told() == ["n1"]
    watcher.runs_for(3600, step=600)
    watcher.set_down()
    for _ in range(6):
        watcher.runs_for(30)
        restarts and watcher.restart()
    assert [(it["state"], it["text"].split(".")[0]) for it in webhook.messages] == [
        ("firing", "gpufleet: unhealthy: n1 (prod)"),
        ("resolved", "gpufleet, resolved: unhealthy: n1 (prod)"),
    ]


@pytest.mark.parametrize(("period", "most"), [(30, 1), (240, 5)])
@pytest.mark.slow
def test_a_flapping_problem_is_damped(watcher, webhook, period, most):
    for _ in range(8):
        for names in (["n1"], []):
            watcher.set_down(*names)
            watcher.runs_for(period, step=15)
    assert len(webhook.messages) == most
    watcher.runs_for(2100, step=150)
    assert webhook.messages[-1]["state"] == "resolved"


def test_a_storm_is_one_message(watcher, webhook):
    watcher.set_down(*(f"n{it}" for it in range(300)))
    watcher.runs_for(60)
    (message,) = webhook.messages
    assert len(message["problems"]) == 300
    assert message["text"].startswith("gpufleet: 300 problems\n")
    assert message["text"].endswith("\nand 290 more")


def test_a_delivery_that_fails_is_kept_across_a_restart(watcher, webhook):
    watcher.set_down("n1")
    webhook.fail("post", 500, times=math.inf)
    with pytest.raises(FleetError) as failure:
        watcher.runs_for(60)
    assert TOKEN not in str(failure.value)
    watcher.restart()
    webhook.heal()
    watcher.runs_for(60)
    assert webhook.told() == ["n1"]


def test_an_unreadable_provider_is_told_and_resolves_nothing(watcher, webhook):
    watcher.set_down("n1")
    watcher.runs_for(60)
    watcher.provider.failure = FleetError("the key was refused")
    watcher.runs_for(3600, step=60)
    assert (webhook.told(), webhook.told("resolved")) == (["n1", "prod"], [])
    assert "the key was refused" in webhook.messages[1]["text"]
    watcher.provider.failure = None
    watcher.runs_for(180)
    assert (webhook.told(), webhook.told("resolved")) == (["n1", "prod"], ["prod"])


def test_outside_text_cannot_ping_a_channel(watcher, webhook):
    reason = "<!channel> <@U123> @everyone <https://example.com|click>"
    watcher.provider.nodes = [node("@here", status="down", reason=reason)]
    watcher.runs_for(60)
    (message,) = webhook.messages
    assert "channel" in message["text"]
    assert not set("<>@") & set(message["text"])


def test_a_channel_gets_what_passes_its_filter_and_is_not_snoozed(watching, webhook):
    watcher = watching(Channel(webhook_env="HOOK", filter="name:n*"))
    watcher.set_down("n1", "n2", "other")
    snapshot = watcher.fleet.collect(120)
    watcher.fleet.snooze([it for it in snapshot.problems if it.name == "n2"], snapshot, 3600)
    watcher.runs_for(60)
    assert webhook.told() == ["n1"]
    watcher.runs_for(4200, step=300)
    assert webhook.told() == ["n1", "n2"]


def test_a_command_gets_the_text_as_its_last_word_and_json_on_stdin(watching, tmp_path):
    script = "import sys; open(sys.argv[1], 'a').write(sys.argv[2] + '\\n' + sys.stdin.read())"
    watcher = watching(Channel(command=(sys.executable, "-c", script, str(tmp_path / "told"))))
    watcher.set_down("$(touch x)")
    watcher.runs_for(60)
    text, body = (tmp_path / "told").read_text().splitlines()
    assert "$(touch x)" in text
    assert json.loads(body)["text"] == text


def test_of_two_watchers_one_acts_until_it_has_been_silent_for_long(watching, webhook, monkeypatch):
    first, second = watching(), watching()
    for one in (first, second, first, second):
        one.set_down("n1")
        one.runs_for(30)
    assert (first.watch.is_acting(), second.watch.is_acting()) == (True, False)
    assert second.notices[0].startswith("Standing by")
    with monkeypatch.context() as long_after:
        long_after.setattr("gpufleet.fleet.team.watch.TAKE_OVER_SECONDS", 0)
        second.runs_for(5, delivers=False)
    for one in (first, second):
        one.set_down("n1", "n2")
        one.runs_for(30)
    assert (first.watch.is_acting(), second.watch.is_acting()) == (False, True)
    assert webhook.told() == ["n1", "n2"]


def test_a_store_that_is_away_is_told_once_and_so_is_its_return(watcher, webhook, folders):
    watcher.runs_for(10)
    (path := folders.state / "store.db").rename(kept := folders.state / "kept")
    path.write_text("not a database, and longer than the header of one " * 10)
    watcher.runs_for(120, delivers=False)
    kept.replace(path)
    watcher.runs_for(10)
    assert (webhook.told(), webhook.told("resolved")) == (["store"], ["store"])


@pytest.mark.parametrize(
    ("alert", "url", "why"),
    [
        ({"webhook_env": "HOOK"}, "", "HOOK, which an alert names, is not set"),
        ({"webhook_env": "HOOK"}, f"hooks.example.com/{TOKEN}", "is not an http(s) URL"),
        ({"filter": "h100"}, "", "needs one of `webhook_env` and `command`"),
        ({"command": ["true"], "filter": "colour:red"}, "", "alerts in the config"),
    ],
)
def test_an_alert_that_could_never_be_sent_is_refused_at_the_start(
    run, home, runpod, monkeypatch, alert, url, why
):
    monkeypatch.setenv("HOOK", url)
    write_config(home, {"runpod": runpod.settings}, alerts=[alert])
    said = run("watch", expect=2).err
    assert why in said
    assert TOKEN not in said
