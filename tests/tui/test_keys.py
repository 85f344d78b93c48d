import re

import pytest

from gpufleet.errors import UsageError
from gpufleet.sdk.actions import START, STOP, TEARDOWN, ActionSpec
from gpufleet.tui.choices import Choice, matching
from gpufleet.tui.keys import Keymap
from tests.support.dashboard import Scripted, dashboard, fleet_of
from tests.support.requirements import REPOSITORY
from tests.support.rows import node

COMMANDS = Keymap({}).commands


def test_no_two_commands_share_a_key():
    keys = [key for command in COMMANDS.values() for key in command.keys.split()]
    assert len(keys) == len(set(keys))


def test_a_configured_key_replaces_the_commands_own_and_is_taken_from_another():
    keymap = Keymap({"teardown": "Ctrl-K, d", "quit": ""}, read_only=False)
    assert [keymap.command_for(key) for key in ("x", "ctrl+k", "d", "q")] == [
        None,
        "teardown",
        "teardown",
        None,
    ]


def test_read_only_holds_for_configured_keys():
    assert Keymap({"teardown": "D"}, read_only=True).command_for("D") is None


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"terdown": "D"}, "Did you mean `teardown`"),
        ({"logs": "hyper+l"}, "is not a key"),
        ({"logs": "ctrl+c"}, "cannot be changed"),
        ({"logs": "L", "lease": "L"}, "both logs and lease"),
    ],
)
def test_bad_keys_are_refused_with_the_cause(keys, message):
    with pytest.raises(UsageError, match=message):
        Keymap(keys, read_only=False)


async def test_a_configured_key_works_and_is_the_one_shown(folders):
    async with dashboard(
        fleet_of(Scripted([node("n")]), folders, keys={"describe": "+"}), view="nodes"
    ) as user:
        assert "+ describe" in user.footer
        await user.press("+")
        assert "Nodes › n" in user.text


def test_the_manual_lists_every_command_with_its_keys():
    rows = re.findall(
        r"^\| (`.+?`) \| `([a-z-]+)` \|", (REPOSITORY / "docs/keys.md").read_text(), re.MULTILINE
    )
    assert {name: keys.replace("`", "") for keys, name in rows} == {
        it.name: it.keys for it in COMMANDS.values()
    }


def action(name, key="", **more):
    def run(provider, call):
        provider.ran.append((name, call.target.name))

    return ActionSpec(name=name, help=f"{name} a machine", run=run, key=key, **more).completed()


def fleet_with(folders, *actions, **options):
    provider = Scripted([node("box", actions=frozenset(it.name for it in actions))])
    provider.ran = []
    return fleet_of(provider, folders, actions=actions, **options), provider.ran


async def test_a_plugins_action_has_a_key_a_hint_help_and_a_confirmation(folders):
    fleet, ran = fleet_with(folders, action("reboot", "R", notes=lambda provider, row: ["Its disk stays."]))
    async with dashboard(fleet, view="nodes") as user:
        assert "R reboot" in user.footer
        await user.press("?")
        assert re.search(r"R +Reboot a machine", user.text)
        await user.press("escape", "R")
        await user.sees("Reboot box?")
        assert "Its disk stays." in user.text
        assert ran == []
        await user.press("y")
        await user.sees("accepted the request to reboot box")
        assert ran == [("reboot", "box")]


@pytest.mark.parametrize(
    "loser",
    [action("rescue", "d"), action("rescue", "R"), action("rescue", "ctrl+c"), action("refresh", "r")],
    ids=["the dashboard's key", "an earlier action's key", "a reserved key", "the dashboard's name"],
)
async def test_an_action_that_loses_its_key_stays_in_the_palette(folders, loser):
    fleet, ran = fleet_with(folders, action("reboot", "R"), loser)
    async with dashboard(fleet, view="nodes") as user:
        assert all(hint in user.footer for hint in ("d describe", "R reboot"))
        assert loser.verb not in user.footer
        await user.press(*f":{loser.name}", "up", "enter")
        await user.sees(f"{loser.name.title()} box?")
        await user.press("y")
        await user.until(lambda: ran == [(loser.name, "box")])


async def test_a_plugins_action_is_remapped_by_its_binding(folders):
    fleet, _ = fleet_with(folders, action("reboot", "R", binding="restart"), keys={"restart": "d"})
    async with dashboard(fleet, view="nodes") as user:
        assert "d reboot" in user.footer


async def test_read_only_offers_a_plugins_action_nowhere(folders):
    fleet, _ = fleet_with(folders, action("reboot", "R"), read_only=True)
    async with dashboard(fleet, view="nodes") as user:
        await user.press("R", "?")
        assert "Follow the log" in user.text
        assert "reboot" not in user.text.lower()
        await user.press("escape", *":reb")
        await user.sees("No such command here.")


def test_an_unknown_name_is_an_error_only_with_every_provider_loaded(folders):
    with fleet_of(Scripted(), folders, keys={"reboot": "d"}) as fleet:
        assert Keymap.of(fleet).command_for("d") == "describe"
    with (
        fleet_of(Scripted(), folders, keys={"reboot": "d"}, limited=False) as fleet,
        pytest.raises(UsageError, match="no command 'reboot'"),
    ):
        Keymap.of(fleet)


@pytest.mark.parametrize(
    ("typed", "offered", "found"),
    [
        *((typo, STOP, []) for typo in ("cordon", "status", "top", "own", "machine", "terdown", "lunch")),
        ("stop", START, []),
        ("start", STOP, []),
        ("stop", STOP, ["stop-start"]),
        ("stop-start", START, ["stop-start"]),
        *((typed, STOP, ["teardown"]) for typed in ("down", "tear d", "teard")),
        ("t", STOP, ["theme", "teardown"]),
    ],
)
def test_a_typo_in_the_palette_finds_nothing_that_spends_or_destroys(typed, offered, found):
    choices = [Choice(it.binding, print, action=it) for it in (TEARDOWN, offered)]
    choices += [Choice("launch", print), Choice("theme", print)]
    assert [it.name for it in matching(choices, typed, Keymap({}))] == found
