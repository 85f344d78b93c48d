import re

import pytest

from gpufleet.model import ProviderState, cards
from gpufleet.views.cells import text_of, width_of
from gpufleet.views.context import ViewContext
from gpufleet.views.fleet_map import fleet_map
from gpufleet.views.overview import printed_sections, spend_lines
from tests.support.rows import node, snapshot


def overview(fleet):
    return "\n".join(text_of(line) for lines in printed_sections(ViewContext(fleet), 80) for line in lines)


def test_it_says_what_is_free_and_the_largest_job_that_fits():
    text = overview(snapshot([node("a", used=3, free=5), node("b", used=4, free=4)]))
    assert re.search(r"H100-SXM +■{7}□{9} +7/16 +9 +0 +5$", text, re.MULTILINE)


def test_spend_has_the_unpriced_gpus_beside_it():
    text = overview(snapshot([node("own"), node("pod", free=1, cost_per_hour=2.0)]))
    assert "$2.00/h +8 unpriced" in text
    assert re.search(r"\$48.00/day +\$1,460/mo", text)


def test_a_narrow_ranking_keeps_the_cents_of_small_amounts():
    context = ViewContext(snapshot([node("pod", free=1, cost_per_hour=0.7)]))
    lines = spend_lines(context, 33, 6)
    assert re.fullmatch(r"prod +0.70 +\(not held\) +0.70", text_of(lines[-1]))


def test_a_fleet_with_no_prices_does_not_cost_zero():
    assert "no prices" in overview(snapshot([node("own")]))
    assert "$" not in overview(snapshot([node("own")]))


def test_a_failed_provider_is_not_an_empty_fleet():
    text = overview(snapshot(providers=[ProviderState(name="prod", type="test", status="error")]))
    assert "? GPUs" in text
    assert ("cost unknown" in text, "$?" in text) == (True, False)
    assert "prod failed" in text


def test_unreadable_cards_are_not_called_free_or_taken():
    text = overview(snapshot([node("a", cards=cards(unknown=8))]))
    assert re.search(r"\?/8 +\? +0 +\?$", text, re.MULTILINE)


@pytest.mark.parametrize(
    ("nodes", "width", "height"), [(1, 76, 4), (25, 76, 4), (25, 156, 14), (300, 196, 30)]
)
def test_the_map_has_one_cell_for_each_card(nodes, width, height):
    fleet = snapshot([node(f"n{n}", used=3, free=5, load=90, provider=f"p{n % 3}") for n in range(nodes)])
    lines = fleet_map(ViewContext(fleet), width, height).lines
    text = "".join(map(text_of, lines))
    assert (text.count("■"), text.count("□")) == (3 * nodes, 5 * nodes)
    assert len(lines) <= height
    assert max(map(width_of, lines)) <= width


def test_a_crowded_map_says_its_scale_and_keeps_rare_states():
    nodes = [node(f"n{n}", used=8, free=0, load=90) for n in range(875)]
    picture = fleet_map(ViewContext(snapshot([*nodes, node("dead", cards=cards(unavailable=1))])), 76, 4)
    assert (picture.cards_per_cell, len(picture.lines)) == (24, 4)
    assert "×" in "".join(map(text_of, picture.lines))


def test_the_map_tells_idle_cards_from_unmeasured_ones():
    fleet = snapshot([node("a", used=1, free=0, load=0), node("b", used=1, free=0)])
    assert text_of(fleet_map(ViewContext(fleet), 76, 4).legend) == "▲ idle  ▣ load ?"
