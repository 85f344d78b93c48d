"""The test that spends money."""

import secrets
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from gpufleet.deadline import Deadline
from gpufleet.errors import NoCapacity, Rejected
from gpufleet.model import Inventory, Job, Launched, Plan, Target, job_id, node_id
from gpufleet.sdk import protocols
from gpufleet.sdk.protocols import LogOptions, Provider
from gpufleet.sdk.testing import rules
from gpufleet.sdk.testing.calls import result_or_none
from gpufleet.sdk.testing.reading import ProviderContract, check_notes
from gpufleet.threads import begin

T = TypeVar("T")


class LaunchContract(ProviderContract):
    """Also launches `task` on the cheapest offer, and tears it down even when a check fails."""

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
        launched = None
        try:
            launched = self.call(partial(provider.submit, plan))
            target = self._see_listed(provider, plan, launched)
            if isinstance(provider, protocols.TailsLogs):
                self._read_log(provider, self._await(provider, "its job to run", partial(_running, target)))
            self._tear_down(provider, target)
        except BaseException as error:
            if launched or not isinstance(error, NoCapacity | Rejected):
                self._clean_up(provider, plan, launched)
            raise
        lost = rules.ids_of(inventory) - rules.ids_of(self.call(provider.inventory))
        assert not lost, f"the teardown also ended {lost}"

    def _see_listed(self, provider: Provider[Any], plan: Plan, launched: Launched) -> Target:
        rules.check_shape(launched, Launched)
        assert launched.kind == ("job" if plan.offer.owned else "node"), f"the launch made a {launched.kind}"
        if isinstance(provider, protocols.HandsOver):
            self.call(partial(provider.hand_over, plan, launched, None, _ignore), self.launch_seconds)
        target_id = _id_of(provider, launched)
        target = self._await(provider, f"{target_id} to be listed", partial(_find, target_id))
        assert target.launch_id == plan.launch_id, "the launch id must come back in the inventory"
        assert isinstance(target, Job) or target.rented, f"{target_id} must be marked as rented"
        assert "terminate" in target.actions, f"{target_id} does not offer terminate"
        listing = self.call(provider.inventory)
        made = listing.nodes if launched.kind == "node" else listing.jobs
        assert sum(row.launch_id == plan.launch_id for row in made) == 1, "the launch was doubled"
        return target

    def _read_log(self, reader: protocols.TailsLogs, job: Job) -> None:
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

    def _tear_down(self, provider: Any, target: Target) -> None:
        def terminate() -> None:
            check_notes(self.call(partial(provider.terminate, target)))

        def is_gone(listing: Inventory) -> bool:
            return _find(target.id, listing) is None

        def remains() -> bool:
            return self.call(partial(provider.remains, target)) is not None

        confirms = isinstance(provider, protocols.ConfirmsTeardown)
        assert not confirms or remains(), "`remains` calls a running target gone"
        terminate()
        terminate()  # The fleet repeats a request whose answer was lost,
        self._await(provider, f"{target.id} to go", is_gone)
        terminate()  # and the target may have gone by then.
        if confirms:
            self._await(provider, "`remains` to give None", lambda _: not remains())

    def _clean_up(self, provider: Any, plan: Plan, launched: Launched | None) -> None:
        known_id = launched and _id_of(provider, launched)
        for row in rules.rows_of(self.call(provider.inventory)):
            if row.id == known_id or (row.launch_id == plan.launch_id and "terminate" in row.actions):
                self.call(partial(provider.terminate, row))

    def _await(self, provider: Provider[Any], what: str, find: Callable[[Inventory], T | None]) -> T:
        """Every listing on the way must keep the rules too."""
        limit = Deadline(self.launch_seconds)
        while True:
            listing = self.call(provider.inventory)
            rules.check_inventory(provider, listing)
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


def _ignore(step: str, fraction: float | None = None) -> None:
    pass
