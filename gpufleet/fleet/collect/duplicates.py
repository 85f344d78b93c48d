"""Rows that several providers list. Each is shown once, under the provider that knows the most about it."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from gpufleet.fleet.collect.listing import Listing
from gpufleet.fleet.collect.same_machine import Witness, is_same_cluster, same_machines, uids
from gpufleet.fleet.collect.source import Source
from gpufleet.model import Job, Node, Target


class Duplicates(NamedTuple):
    aliases: Mapping[str, tuple[str, ...]] = {}  # the hidden ids, by the id that is shown
    shown_as: Mapping[str, str] = {}  # the reverse
    same_account: Collection[str] = ()  # hidden ids whose journal entries move to the row that is shown
    without: Mapping[str, Listing] = {}  # the listings that have any hidden rows, less those, by provider
    joined: Mapping[str, Sequence[Node]] = {}  # by the shown id, rows that tell other things of the machine
    same_as: Mapping[str, str] = {}  # by provider, the one under which its cluster is shown

    def is_repeat(self, row_id: str) -> bool:
        """Whether it is hidden, and has nothing to add."""
        shown = self.shown_as.get(row_id)
        return shown is not None and all(row.id != row_id for row in self.joined.get(shown, ()))


_NONE = Duplicates()


class DuplicateFinder:
    def __init__(self, sources: Mapping[str, Source], same_machine: Sequence[Sequence[str]]) -> None:
        self._sources, self._declared = sources, same_machine
        self._latest: tuple[Sequence[Listing], Duplicates] = (), _NONE

    def find(self) -> Duplicates:
        current_first = sorted(self._sources.values(), key=lambda source: source.error is not None)
        listed = [(source, listing) for source in current_first if (listing := source.listing)]
        before, found = self._latest
        if [id(listing) for _, listing in listed] != list(map(id, before)):
            witnesses = [
                Witness(it, (source.type, *source.aliases), source.schedules) for source, it in listed
            ]
            failing = {source.name for source, _ in listed if source.error}
            found = _Search(witnesses, failing).run(self._declared) if listed[1:] or self._declared else _NONE
            self._latest = [listing for _, listing in listed], found
        return found


class _Search:
    """Each step hides rows, so that the next sees fewer."""

    def __init__(self, witnesses: Sequence[Witness], failing: Collection[str]) -> None:
        self._witnesses = {witness.name: witness for witness in witnesses}
        self._failing = failing
        self._shown_as: dict[str, str] = {}
        self._changed: set[str] = set()

    def run(self, declared: Sequence[Sequence[str]]) -> Duplicates:
        self._within_accounts()
        same_account, same_as = set(self._shown_as), dict(self._within_clusters())
        joined = dict(self._across_kinds(declared))
        if not self._changed:
            return _NONE
        shown_as = {hidden: self._shown_id(hidden) for hidden in self._shown_as}
        aliases: dict[str, tuple[str, ...]] = {}
        for hidden, shown in shown_as.items():
            aliases[shown] = (*aliases.get(shown, ()), hidden)
        without = {name: _with_shown_nodes(self._witnesses[name].listing, shown_as) for name in self._changed}
        return Duplicates(aliases, shown_as, same_account, without, joined, same_as)

    def _within_accounts(self) -> None:
        """The row that is shown is that of the first provider which can read the machine's jobs."""
        listings = [witness.listing for witness in self._witnesses.values()]
        namespaces = [listing.scope.namespace for listing in listings]
        listings = [it for it in listings if namespaces.count(it.scope.namespace) > 1 and _rents(it)]
        copies: dict[tuple[object, ...], list[tuple[Listing, Target]]] = {}
        for listing in listings:
            rows: list[Target] = [
                *listing.nodes.where(_is_rented),
                *(it for it in listing.jobs if not it.nodes),
            ]
            for row in rows:
                born = None if isinstance(row, Node) and row.created_at_estimated else row.created_at
                identity = (
                    listing.scope.namespace,
                    type(row),
                    row.key,
                    born if listing.scope.is_global else None,
                )
                copies.setdefault(identity, []).append((listing, row))
        hidden: list[tuple[Target, Target | None]] = []
        for same in (it for it in copies.values() if len(it) > 1):
            (home, shown), *others = sorted(same, key=lambda it: it[1].id in it[0].inventory.jobs_unread_on)
            for listing, row in others:
                hidden.append((row, shown))
                jobs = listing.jobs_on(row.id)
                hidden += [
                    (job, home.find(shown.provider + job.id.removeprefix(job.provider))) for job in jobs
                ]
        self._hide(hidden)
        for kind in ("volumes", "reservations"):
            seen: set[tuple[str, str]] = set()
            for listing in (self._witnesses[it.scope.provider].listing for it in listings):
                namespace, listed = listing.scope.namespace, getattr(listing.inventory, kind)
                first_seen = [it for it in listed if (namespace, it.key) not in seen]
                seen.update((namespace, it.key) for it in first_seen)
                if len(first_seen) < len(listed):
                    self._put(replace(listing, inventory=replace(listing.inventory, **{kind: first_seen})))

    def _within_clusters(self) -> Iterator[tuple[str, str]]:
        """Yields each provider whose cluster is shown under another, and that other."""

        def blindness(witness: Witness) -> tuple[bool, ...]:
            listing = witness.listing
            inventory = listing.inventory
            return (
                witness.name in self._failing,
                inventory.loading,
                inventory.nodes_hidden,
                bool(listing.partial),
            )

        schedulers = sorted((it for it in self._witnesses.values() if it.schedules), key=blindness)
        for place, witness in enumerate(schedulers):
            homes = [home for home in schedulers[:place] if is_same_cluster(home, witness)]
            for home in homes:
                left = self._witnesses[witness.name].listing
                rows: list[Target] = [*left.nodes, *left.jobs]
                self._hide([(row, twin) for row in rows if (twin := _twin_in(home.listing, row))])
            if homes:
                yield witness.name, homes[0].name

    def _across_kinds(self, declared: Sequence[Sequence[str]]) -> Iterator[tuple[str, Sequence[Node]]]:
        """A scheduler knows who holds the cards, so its row is shown; failing that, the one that bills."""
        witnesses, order = self._witnesses, list(self._witnesses)
        hidden: list[tuple[Target, Target | None]] = []
        for group in same_machines(list(witnesses.values()), declared):
            shown, *others = sorted(
                group,
                key=lambda it: (
                    not witnesses[it.provider].schedules,
                    not it.rented,
                    order.index(it.provider),
                ),
            )
            home = witnesses[shown.provider].listing
            known = {job.launch_id: job for job in home.jobs_on(shown.id) if job.launch_id}
            for node in others:
                hidden.append((node, shown))
                for job in witnesses[node.provider].listing.jobs_on(node.id):
                    if job.launch_id in known:
                        hidden.append((job, known[job.launch_id]))
                    elif not (job.actions or shown.id in home.inventory.jobs_unread_on):
                        hidden.append((job, None))  # A bare process: the shown row's provider names its job.
            yield shown.id, others
        self._hide(hidden)

    def _hide(self, rows: Sequence[tuple[Target, Target | None]]) -> None:
        """Each with the row that is shown in its place, if there is one."""
        self._shown_as |= {row.id: shown.id for row, shown in rows if shown}
        for provider in {row.provider for row, _ in rows}:
            listing, own = (
                self._witnesses[provider].listing,
                [it for it, _ in rows if it.provider == provider],
            )
            nodes = listing.nodes.updated({row.id: None for row in own if isinstance(row, Node)})
            jobs = listing.jobs.updated({row.id: None for row in own if isinstance(row, Job)})
            self._put(replace(listing, nodes=nodes, jobs=jobs))

    def _put(self, listing: Listing) -> None:
        name = listing.scope.provider
        self._witnesses[name] = self._witnesses[name]._replace(listing=listing)
        self._changed.add(name)

    def _shown_id(self, row_id: str) -> str:
        while row_id in self._shown_as:
            row_id = self._shown_as[row_id]
        return row_id


def _twin_in(listing: Listing, row: Target) -> Target | None:
    """A user with fewer rights may group a job's pods otherwise, and so give it another key."""
    rows: Mapping[str, Sequence[Target]] = (listing.nodes if isinstance(row, Node) else listing.jobs).grouped(
        uids
    )
    by_uid = next(iter(rows.get(row.uid or "", ())), None)
    return by_uid or listing.find(listing.scope.provider + row.id.removeprefix(row.provider))


def _with_shown_nodes(listing: Listing, shown_as: Mapping[str, str]) -> Listing:
    """A job that only this provider lists runs on the node as it is shown."""

    def moved(job: Job) -> Job:
        replicas = (replace(it, node=shown_as.get(it.node or "", it.node)) for it in job.replicas)
        return replace(job, replicas=tuple(replicas))

    edits = {job.id: moved(job) for job in listing.jobs if not shown_as.keys().isdisjoint(job.nodes)}
    return replace(listing, jobs=listing.jobs.updated(edits))


def _rents(listing: Listing) -> bool:
    return listing.scope.is_global or bool(listing.nodes.where(_is_rented))


def _is_rented(node: Node) -> bool:
    return node.rented
