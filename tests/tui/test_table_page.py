from gpufleet.model import ProviderState
from gpufleet.tui.pages.table import TablePage
from gpufleet.views.context import ViewContext
from gpufleet.views.nodes import NODES
from tests.support.rows import node, snapshot


def test_the_first_row_is_selected_when_the_last_provider_arrives_and_never_again():
    slow = ProviderState(name="prod", type="test", status="loading")
    loading = ViewContext(snapshot([node("c")], providers=[slow]))
    page = TablePage(NODES, loading)
    page.update(loading)
    page.update(ViewContext(snapshot([node("b"), node("c")])))
    assert page.record.name == "b"
    page.update(ViewContext(snapshot([node("a"), node("b"), node("c")])))
    assert page.record.name == "b"
