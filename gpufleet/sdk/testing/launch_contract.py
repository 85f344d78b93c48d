"""The contract test that launches, and so may cost money."""

import secrets
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, TypeVar

from gpufleet.deadline import Deadline
from gpufleet.errors import NoCapacity, Rejected
from gpufleet.model import Inventory, Job, Launched, Plan, Target, job_id, node_id
from gpufleet.sdk import protocols
from gpufleet.sdk.protocols import LogOptions, Provider
from gpufleet.sdk.testing import rules
from gpufleet.sdk.testing.calls import Watch, result_or_none
from gpufleet.sdk.testing.provider_contract import ProviderContract
from gpufleet.threads import begin

T = TypeVar("T")


class LaunchContract(ProviderContract):
    """Also launches `task` on `offer`, and tears down all that it created, even when a check fails."""

    log_text = "started"  # `task` prints it, and then keeps running
    launch_seconds: float = 1800  # for a machine to boot, or to go
    poll_seconds: float = 2

    def test_a_launch_is_listed_tailed_and_torn_down(
        self, provider: Provider[Any], inventory: Inventory
    ) -> None:
        assert isinstance(provider, protocols.Launches), "the provider does not implement Launches"
        assert isinstance(provider, protocols.Terminates), "what is launched could not be torn down"
        plan = provider.plan(self.task, self.offer(provider, inventory), secrets.token_hex(6))
        print(f"Launch {plan.launch_id}: if this test is cut short, look for {plan.task.name} at the source.")
        created: list[Launched] = []
        with self._watching(provider) if isinstance(provider, protocols.Watches) else nullcontext() as watch:
            try:
                if watch:  # so that the launch reaches it as a change
                    watch.wait_until(lambda: watch.first, self.call_seconds)
                launched = self.call(partial(provider.submit, plan))
                rules.check_shape(launched, Launched)
                created += [launched, *launched.siblings]
                if isinstance(provider, protocols.HandsOver):
                    hand_over = partial(provider.hand_over, plan, launched, None, lambda *_, **__: None)
                    self.call(hand_over, self.launch_seconds)
                targets = self._check_listed(provider, plan, created)
                self._check_watched(provider, watch, targets, present=True)
                if isinstance(provider, protocols.TailsLogs):
                    self._check_log(
                        provider, self._await(provider, "its job to run", partial(_running, targets[0]))
                    )
                self._tear_down(provider, targets)
                self._check_watched(provider, watch, targets, present=False)
            except BaseException as error:
                if created or not isinstance(error, NoCapacity | Rejected):
                    self._clean_up(provider, plan, created)
                raise
        lost = rules.ids_of(inventory) - rules.ids_of(self.call(provider.inventory))
        assert not lost, f"the teardown also ended {lost}"

    def _check_listed(self, provider: Provider[Any], plan: Plan, created: Sequence[Launched]) -> list[Target]:
        kind, targets = "job" if plan.offer.owned else "node", []
        for launched in created:
            assert launched.kind == kind, f"the launch made a {launched.kind}"
            target_id = _id_of(provider, launched)
            target = self._await(provider, f"{target_id} to be listed", partial(_find, target_id))
            assert target.launch_id == plan.launch_id, f"the launch id must come back on {target_id}"
            assert isinstance(target, Job) or target.rented, f"{target_id} must be marked as rented"
            assert "terminate" in target.actions, f"{target_id} does not offer terminate"
            targets.append(target)
        listing = self.call(provider.inventory)
        rows = listing.nodes if kind == "node" else listing.jobs
        made = [row.id for row in rows if row.launch_id == plan.launch_id]
        assert sorted(made) == sorted(target.id for target in targets), (
            f"the launch was doubled, or its `siblings` are wrong: it made {made}"
        )
        return targets

    def _check_watched(
        self, provider: Provider[Any], watch: Watch | None, targets: Sequence[Target], *, present: bool
    ) -> None:
        """A watch that yields `Changes` must report these rows as they come and go."""

        def agrees() -> bool:
            ids = rules.ids_of(watch.latest) if watch and watch.latest else set()
            return all((target.id in ids) == present for target in targets)

        if watch and not watch.wait_until(agrees, provider.refresh_seconds + self.grace_seconds):
            # A watch that has failed is judged when it is closed.
            exempt = not watch.yields_changes or watch.outcome.done()
            assert exempt or watch.wait_until(agrees, self.call_seconds), (
                f"the watch never {'added' if present else 'removed'} {[target.id for target in targets]}"
            )

    def _check_log(self, reader: protocols.TailsLogs, job: Job) -> None:
        def read(options: LogOptions, deadline: Deadline) -> bytes:
            return b"".join(reader.logs(job, job.replicas[0], options, deadline))

        following, wanted = Deadline(), self.log_text.encode()
        chunks = reader.logs(job, job.replicas[0], LogOptions(follow=True), following)

        def follow_until_seen(_: Deadline) -> bool:
            log = bytearray()
            for chunk in chunks:
                log += chunk
                if wanted in log:
                    return True
            return False

        try:
            assert self.call(follow_until_seen), f"following the log never gave {self.log_text!r}"
            rest = begin(lambda: b"".join(chunks))
            assert wanted in self.call(partial(read, LogOptions())), f"the log lacks {self.log_text!r}"
            assert not self.call(partial(read, LogOptions(tail=0))), "a tail of no lines must be empty"
        finally:
            following.cancel()
        result_or_none(rest, self.grace_seconds, "following a log, once cancelled,")

    def _tear_down(self, provider: Any, targets: Sequence[Target]) -> None:
        def terminate() -> None:
            for target in targets:
                rules.check_notes(self.call(partial(provider.terminate, target)))

        def remains() -> list[bool]:
            return [self.call(partial(provider.remains, target)) is not None for target in targets]

        ids = {target.id for target in targets}
        confirms = isinstance(provider, protocols.ConfirmsTeardown)
        assert not confirms or all(remains()), "`remains` calls a running target gone"
        terminate()
        terminate()  # The fleet repeats a request whose answer was lost,
        self._await(provider, f"{sorted(ids)} to go", lambda listing: ids.isdisjoint(rules.ids_of(listing)))
        terminate()  # and the targets may have gone by then.
        if confirms:
            self._await(provider, "`remains` to give None", lambda _: not any(remains()))

    def _clean_up(self, provider: Any, plan: Plan, created: Sequence[Launched]) -> None:
        known = [_id_of(provider, launched) for launched in created]
        for row in rules.rows_of(self.call(provider.inventory)):
            if row.id in known or (row.launch_id == plan.launch_id and "terminate" in row.actions):
                self.call(partial(provider.terminate, row))

    def _await(self, provider: Provider[Any], what: str, find: Callable[[Inventory], T | None]) -> T:
        """List until `find` returns something. Each listing is checked against the rules."""
        limit = Deadline(self.launch_seconds)
        while True:
            listing = self.call(provider.inventory)
            rules.check_inventory(provider, listing, self.plugin_actions)
            if found := find(listing):
                return found
            assert limit.wait(self.poll_seconds), f"gave up waiting for {what}"


def _id_of(provider: Provider[Any], launched: Launched) -> str:
    return (node_id if launched.kind == "node" else job_id)(provider.name, launched.key)


def _find(target_id: str, listing: Inventory) -> Target | None:
    return next((row for row in rules.rows_of(listing) if row.id == target_id), None)


def _running(target: Target, listing: Inventory) -> Job | None:
    for job in listing.jobs:
        if target.id in (job.id, *job.nodes):
            assert not job.finished, f"`task` must keep running, but it {job.status}: {job.reason}"
            if job.status == "running":
                assert "logs" in job.actions, f"{job.id} does not offer logs"
                return job
    return None
