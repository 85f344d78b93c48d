"""What a launch would send, and what the policy changed."""

import re
from collections.abc import Sequence

from gpufleet.documents import dump_yaml
from gpufleet.fleet.actions.launch import Placement, describe_candidate, masked_request
from gpufleet.fleet.fleet import Fleet
from gpufleet.secret import redact
from gpufleet.tui.dialogs.dialog import MessageDialog
from gpufleet.tui.widgets import Bullet
from gpufleet.views import glyphs
from gpufleet.views.cells import Span


class PreviewDialog(MessageDialog):
    pass


def preview(fleet: Fleet, placement: Placement) -> tuple[str, Sequence[Bullet]]:
    """The heading and the text. It blocks, and raises FleetError if there is nowhere to launch."""
    plan = fleet.launcher.preview(placement)
    where = describe_candidate(placement.expected) if placement.expected else plan.offer.provider
    changes = [*(f"Policy: {change}" for change in placement.request.changes), *plan.changes]
    notes: list[Bullet] = [(glyphs.MARK, change, "text") for change in changes]
    notes += [(glyphs.WARNING, warning, "warning") for warning in fleet.launcher.warnings(placement, plan)]
    plain_request = redact(dump_yaml(masked_request(plan))).rstrip()
    # The odd parts are the keys.
    parts = re.split(r"(?m)(^[ -]*[\w./-]+:(?= |$))", "\n" * bool(notes) + plain_request)
    request = tuple(Span(part, "muted" if at % 2 else "text") for at, part in enumerate(parts))
    return f"What would be sent: {where}", [*notes, ("", request, "text")]
