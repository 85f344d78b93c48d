"""Answers about a row that take into account every provider that lists it."""

from collections.abc import Mapping, Sequence

from gpufleet.fleet.collect.duplicates import DuplicateFinder
from gpufleet.fleet.collect.source import Source
from gpufleet.model import Job, Node, Target


class Aliases:
    def __init__(self, sources: Mapping[str, Source], duplicates: DuplicateFinder) -> None:
        self._sources, self._duplicates = sources, duplicates

    def jobs_on(self, node: Node) -> Sequence[Job]:
        """As any provider that lists the machine tells them, each once."""
        duplicates = self._duplicates.find()
        shown = duplicates.shown_as.get(node.id, node.id)
        names = (
            [row.provider for row in self.copies(node)] if shown in duplicates.aliases else [node.provider]
        )
        listings = (
            duplicates.without.get(name) or self._sources[name].listing for name in dict.fromkeys(names)
        )
        return [job for listing in listings if listing for job in listing.jobs_on(shown)]

    def copies(self, target: Target) -> list[Target]:
        """The rows that it stands for, as their providers list them. The one that is shown comes first."""
        duplicates = self._duplicates.find()
        shown = duplicates.shown_as.get(target.id, target.id)
        if shown not in duplicates.aliases:
            return [target]
        listings = [source.listing for source in self._sources.values() if source.listing]
        rows = (listing.find(it) for it in (shown, *duplicates.aliases[shown]) for listing in listings)
        return list(filter(None, rows)) or [target]

    def read_only_provider_of(self, target: Target) -> str | None:
        """One that lists it, or that has the same account and cannot be read just now."""
        guarded = [source for source in self._sources.values() if source.read_only]
        listed_by = {row.provider for row in (target, *self.copies(target))} if guarded else set()
        own = self._sources[target.provider].scope
        for source in guarded:
            is_unread = source.listing is None or source.error is not None
            if source.name in listed_by or (
                is_unread and own and source.scope and own[1:] == source.scope[1:]
            ):
                return source.name
        return None

    def excluded_nodes(self, provider: str) -> frozenset[str]:
        """The keys of its machines that take jobs only through another provider, or from nobody."""
        duplicates, excluded = self._duplicates.find(), set()
        for shown, others in duplicates.joined.items():
            rows = self.copies(others[0])
            is_closed = any(self._sources[row.provider].read_only for row in rows)
            is_scheduled = self._sources[rows[0].provider].schedules
            own = (row for row in rows if row.provider == provider)
            excluded |= {row.key for row in own if is_closed or (is_scheduled and row.id != shown)}
        return frozenset(excluded)

    def listed_nodes(self) -> list[Node]:
        """Those that are shown."""
        shown_as = self._duplicates.find().shown_as
        listings = (source.listing for source in self._sources.values() if source.listing)
        return [node for listing in listings for node in listing.nodes if node.id not in shown_as]
