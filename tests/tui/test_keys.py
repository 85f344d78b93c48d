import re

import pytest

from gpufleet.errors import UsageError
from gpufleet.tui.keys import COMMANDS, Keymap
from tests.support.dashboard import Scripted, dashboard, fleet_of
from tests.support.requirements import REPOSITORY
from tests.support.rows import node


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
