"""The tables that can be asked for by name."""

from collections.abc import Mapping
from typing import Any

from gpufleet.model import Snapshot
from gpufleet.views.cards import GPUS
from gpufleet.views.context import ViewContext
from gpufleet.views.jobs import JOBS
from gpufleet.views.nodes import NODES
from gpufleet.views.prices import PRICES
from gpufleet.views.problems import PROBLEMS
from gpufleet.views.table import Row, Sort, View

_TABLES: tuple[View[Any], ...] = (NODES, GPUS, JOBS, PRICES, PROBLEMS)
VIEWS: Mapping[str, View[Any]] = {view.name: view for view in _TABLES}


def select_rows(
    view: View[Any],
    snapshot: Snapshot,
    *,
    filter_text: str = "",
    show_all: bool = False,
    sort: Sort | None = None,
) -> list[Row]:
    context = ViewContext(snapshot, filter_text, show_all)
    return view.sorted(view.rows(context), context, sort)
