"""Which cards each running job holds. The nodes' own counts bound it, whatever the jobs asked for."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from gpufleet.providers.slurm.gres import GPU, Gres, slice_fraction
from gpufleet.providers.slurm.nodes import NodeState
from gpufleet.providers.slurm.records import Allocations, JobRecord


class Holding(NamedTuple):
    """Of one job on one node."""

    units: tuple[int, ...] = ()
    cards: float = 0  # a share is a fraction
    slices: float = 0  # in cards, though the node does not list the cards that they are cut from
    is_shared: bool = False


class Holdings:
    def __init__(
        self, jobs: Iterable[JobRecord], nodes: Mapping[str, NodeState], allocations: Allocations
    ) -> None:
        self.held: dict[tuple[str, str], Holding] = {}  # by job id and node
        self.guessed: set[str] = set()  # nodes on which a card may be given to the wrong job
        self._nodes = nodes
        self._left = {name: sorted(state.use.whole) for name, state in nodes.items()}
        self._shares_left = {name: float(len(state.use.shared)) for name, state in nodes.items()}
        placed = [
            job for job in jobs if job.node_list and job.status in ("running", "starting", "terminating")
        ]
        unsaid = [job for job in placed if not self._take_as_said(job, allocations.get(job.id))]
        # The surest claims go first, and the others share what is left.
        for job in sorted(unsaid, key=_doubt):
            self._infer(job)

    def _take_as_said(self, job: JobRecord, said: Mapping[str, Sequence[Gres]] | None) -> bool:
        if said is None or job.request.name != GPU or set(said) != set(job.nodes):
            return False
        units = {
            name: [index for gres in some if gres.name == GPU for index in gres.cards or ()]
            for name, some in said.items()
        }
        if sum(map(len, units.values())) < job.request.total:
            return False
        for name, some in units.items():
            state = self._nodes.get(name)
            if not (state and state.use.is_exact and set(some).issubset(self._left[name])):
                return False
        for name, some in units.items():
            self._take(job, name, some)
        return True

    def _infer(self, job: JobRecord) -> None:
        request, names = job.request, [name for name in job.nodes if name in self._nodes]
        if request.name != GPU:
            for name in names:
                self._take_share(job, name, request.total / len(names))
        elif job.sharing == "NO":  # An exclusive job is given every card.
            for name in names:
                self._guess(job, name, len(self._left[name]), any_type=True)
        elif request.per_node is not None:
            for name in names:
                self._guess(job, name, request.per_node)
        else:
            wanted = request.total
            for place, name in enumerate(names, 1):
                wanted -= self._guess(job, name, -(-wanted // (len(names) - place + 1)))
            for name in names:
                wanted -= self._guess(job, name, wanted)

    def _guess(self, job: JobRecord, name: str, number: int, *, any_type: bool = False) -> int:
        if number <= 0:
            return 0
        state, wanted = self._nodes[name], None if any_type else job.request.type
        left, units = self._left[name], state.layout.units
        taken = [index for index in left if wanted in (None, units[index].type)][:number]
        if not state.use.is_exact or len(taken) < len(left):
            self.guessed.add(name)
        self._take(job, name, taken)
        return len(taken)

    def _take(self, job: JobRecord, name: str, taken: Sequence[int]) -> None:
        if taken:
            self._left[name] = [index for index in self._left[name] if index not in taken]
            units, layout = (
                (*self.held.get((job.id, name), Holding()).units, *taken),
                self._nodes[name].layout,
            )
            slices = [slice_fraction(layout.units[it].type) for it in units if layout.units[it].slice]
            self.held[job.id, name] = Holding(units, len(units) - len(slices), sum(slices))

    def _take_share(self, job: JobRecord, name: str, number: float) -> None:
        state, left = self._nodes[name], self._shares_left[name]
        if (part := min(left, number / state.layout.per_card(job.request.name))) > 0:
            shared = sorted(state.use.shared)
            unit = shared[min(len(shared) - 1, int(len(shared) - left + part / 2))]
            self._shares_left[name] -= part
            self.guessed.update([name] * (len(shared) > 1))
            kind = state.layout.units[unit]
            cards, slices = (0, part * slice_fraction(kind.type)) if kind.slice else (part, 0)
            self.held[job.id, name] = Holding((unit,), cards, slices, is_shared=True)


def _doubt(job: JobRecord) -> tuple[bool, bool, bool, bool]:
    """A completing job has mostly given its cards back."""
    request = job.request
    is_spread = request.per_node is None and request.nodes > 1
    return job.status == "terminating", job.sharing == "NO", is_spread, request.type is None
