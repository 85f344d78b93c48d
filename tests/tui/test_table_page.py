import pytest
from msgspec.structs import replace

from gpufleet.model import ProviderState
from gpufleet.tui.keys import Keymap
from gpufleet.tui.navigation import Navigator
from gpufleet.tui.pages.table import TablePage
from gpufleet.tui.preferences import Preferences
from gpufleet.views import TABS
from gpufleet.views.cells import text_of
from gpufleet.views.context import ViewContext
from gpufleet.views.nodes import VIEW
from tests.support.rows import node, snapshot


def test_the_first_row_is_selected_when_the_last_provider_arrives_and_never_again():
    slow = ProviderState(name="prod", type="test", status="loading")
    loading = ViewContext(snapshot([node("c")], providers=[slow]))
    page = TablePage(VIEW, loading)
    page.update(loading)
    page.update(ViewContext(snapshot([node("b"), node("c")])))
    assert page.record.name == "b"
    page.update(ViewContext(snapshot([node("a"), node("b"), node("c")])))
    assert page.record.name == "b"


@pytest.mark.parametrize("tab", TABS)
def test_every_tab_says_when_nothing_matches_the_filter(tab):
    keymap, start = Keymap({}, read_only=False), Preferences(view=tab)
    loaded = replace(snapshot([node("a")]), events=[])
    navigator = Navigator(loaded, keymap, start, filter_text="zz", show_all=False)
    text = "\n".join(text_of(line.spans) for line in navigator.page.lines((), 100, 20))
    assert "Nothing here matches the filter /zz" in text
    assert "No " not in text


@pytest.mark.parametrize("drawn_between", [True, False])
def test_a_row_that_changes_is_drawn_anew_whether_or_not_it_was_in_sight(drawn_between):
    nodes = [node(f"n{number:03}") for number in range(100)]
    page = TablePage(VIEW, ViewContext(snapshot(nodes)))

    def show(changed):
        rows = [replace(it, status="cordoned") if it.name in changed else it for it in nodes]
        page.update(ViewContext(snapshot(rows)))

    def cordoned_near(position):
        page.pick(position)
        lines = [text_of(line.spans) for line in page.lines((), 120, 10)]
        return {it.name for it in nodes for line in lines if it.name in line and "cordoned" in line}

    show({"n000", "n099"})  # From here on, no column needs to grow.
    assert (cordoned_near(0), cordoned_near(99)) == ({"n000"}, {"n099"})
    show({"n001", "n098"})
    if drawn_between:
        assert cordoned_near(0) == {"n001"}
    show({"n001", "n098"})
    assert (cordoned_near(0), cordoned_near(99)) == ({"n001"}, {"n098"})
    show({"n002", "n097"})
    assert (cordoned_near(0), cordoned_near(99)) == ({"n002"}, {"n097"})
