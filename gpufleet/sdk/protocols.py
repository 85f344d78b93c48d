"""What a provider must do, and the small protocols that it may add.

Methods block, and are called from several threads at once. Each gets a `Deadline` that it must honour,
and fails with a `ProviderError` that names the cause and the fix.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import ClassVar, Generic, Protocol, runtime_checkable

from gpufleet.deadline import Deadline
from gpufleet.model import (
    Changes,
    Check,
    Details,
    Inventory,
    Job,
    Launched,
    Node,
    Offer,
    Plan,
    Reading,
    Replica,
    Target,
    Task,
)
from gpufleet.sdk.actions import Progress as Progress
from gpufleet.sdk.plugin import SettingsT
from gpufleet.storage import Folders


class Provider(ABC, Generic[SettingsT]):
    """One source of machines. Building one reads nothing: a missing key is an error of `inventory`."""

    refresh_seconds: ClassVar[float] = 15
    timeout_seconds: ClassVar[float] = 30  # for one call

    def __init__(self, name: str, settings: SettingsT, folders: Folders) -> None:
        self.name = name
        self.settings = settings
        self.folders = folders  # its own; they may not exist yet

    @abstractmethod
    def inventory(self, deadline: Deadline) -> Inventory:
        """A fresh listing. Raise rather than return an empty one; one odd record never costs the rest."""

    def account(self) -> str:
        """A stable fingerprint, holding no secret, of the account or cluster behind this provider.

        Keys are taken to be unique only within it, unless `key_namespace` says more. It makes no request.
        """
        return self.name

    def key_namespace(self) -> str | None:
        """For a vendor whose keys are unique across accounts: its name, such as its API's address.

        Leases then follow a machine to a new API key, and `created_at` must be exact. It makes no request.
        """
        return None

    def close(self) -> None:
        """Release connections and child processes."""


@runtime_checkable
class Watches(Protocol):
    def watch(self, deadline: Deadline) -> Iterator[Inventory | Changes]:
        """Take the place of polling: yield a whole `Inventory`, and then `Changes` to it, until cancelled.

        A whole one may come again at any time; it should reuse the records that did not change. Yield
        at least every `refresh_seconds` while the rows are known to be current, if only an empty `Changes`.
        Raise once they may be out of date: the fleet marks them stale and calls again.
        """


@runtime_checkable
class OmitsHiddenJobs(Protocol):
    def omit_hidden_jobs(self, omit: bool) -> None:
        """While `omit`, an inventory may lack the jobs with no GPUs, `launch_id` or `lease_note`.

        It then sets `omits_hidden_jobs`. Once `omit` is off again, a watch yields a whole one with all jobs.
        """


@runtime_checkable
class ReadsLoad(Protocol):
    def readings(self, nodes: Sequence[Node], deadline: Deadline) -> Iterable[Reading]:
        """Measure these nodes, the first ones first. Skip those that cannot be read.

        Raise `RateLimited` if no turn is left for the rest. Those after the last node that got a `Reading`,
        if only an empty one, then go first the next time. Raise `Rejected` for a right that the login lacks.
        """


@runtime_checkable
class Sells(Protocol):
    def offers(self, deadline: Deadline, gpus: int | None = None) -> Sequence[Offer]:
        """Live prices and stock, sold-out machines included.

        `gpus` is the size about to be launched, for a vendor whose stock depends on it.
        """


@runtime_checkable
class Launches(Protocol):
    """Launches into the pools of its inventory.

    For a rented or spot pool, `plan` gets one of the provider's offers. For an owned or reserved one, the
    fleet derives an offer with the tier OWNED_TIER, the task's `gpus`, and the nodes' own `gpu_model`
    (the task's, where nodes are hidden). Either way, `offer.pool` names the pool.
    """

    def plan(self, task: Task, offer: Offer, launch_id: str) -> Plan:
        """Work the launch out, with no request and no side effect, or raise `Rejected` with the reason.

        `launch_id` is 12 hex digits. It must come back as `launch_id` on what the launch creates.
        """

    def submit(self, plan: Plan, deadline: Deadline) -> Launched:
        """Make the one call that creates it, and return at once. Never resend that call.

        Raise `NoCapacity` or `Rejected` only if nothing was created; any other failure is `Uncertain`.
        """


@runtime_checkable
class HandsOver(Protocol):
    def hand_over(
        self, plan: Plan, launched: Launched, bundle: Path | None, progress: Progress, deadline: Deadline
    ) -> None:
        """Finish a launch once its id is in the journal: wait for the machine, upload, start the job.

        `bundle` is the archive of the task's local files, which `job_command` unpacks.
        """


@runtime_checkable
class Terminates(Protocol):
    def teardown_notes(self, target: Target) -> Sequence[str]:
        """For the confirmation: what data is lost, and what stays behind. It makes no request."""

    def terminate(self, target: Target, deadline: Deadline) -> Sequence[str]:
        """Ask for exactly this target's end, and return any notes for the user. Safe to repeat.

        A target that is already gone is no error. `Rejected` means that nothing was destroyed;
        after any other failure the fleet asks again. Only a later listing proves it gone.
        """


@runtime_checkable
class Batches(Protocol):
    """For a vendor that takes many machines in one call."""

    def batch_size(self, action: str) -> int:
        """The most machines in one call of the action of this name, such as "terminate". 1 if it has none."""

    def run_batch(self, action: str, nodes: Sequence[Node], deadline: Deadline) -> None:
        """As the action on each. After `Rejected`, which changed none, each half is tried by itself."""


@runtime_checkable
class ConfirmsTeardown(Protocol):
    def remains(self, target: Target, deadline: Deadline) -> str | None:
        """What is left of a terminated target, or None once it holds nothing. Saves a whole listing."""


@runtime_checkable
class StopsAndStarts(Protocol):
    def stop_notes(self, node: Node) -> Sequence[str]:
        """For the confirmation: what is wiped, and what still bills. It makes no request."""

    def start_price(self, node: Node, deadline: Deadline) -> float | None:
        """What a stopped machine will cost per hour once it runs."""

    def stop(self, node: Node, deadline: Deadline) -> None: ...

    def start(self, node: Node, deadline: Deadline) -> None: ...


@runtime_checkable
class EnforcesLeases(Protocol):
    def set_lease(self, job: Job, expires_at: datetime | None, deadline: Deadline) -> None:
        """Set, move or remove the end of a job that has `enforces_own_lease`."""


@runtime_checkable
class StopsAfterLease(Protocol):
    """For a vendor whose own timer can stop a machine, as a net under a lease that nothing enforces."""

    def stop_time(self, node: Node, deadline: Deadline) -> datetime | None:
        """When a timer that follows the lease stops the machine, or None if there is none."""

    def move_stop_time(self, node: Node, lease_ends: datetime | None, deadline: Deadline) -> datetime | None:
        """Put the timer a little after the lease, or lift it with the lease. `node.stops_at` is `stop_time`.

        Return the time that the vendor has confirmed, or None for no timer. Raise if it did not confirm.
        """


@dataclass(frozen=True, kw_only=True)
class LogOptions:
    follow: bool = False
    tail: int | None = None  # lines; None is all
    previous: bool = False  # the run before the last restart
    container: str | None = None


@runtime_checkable
class TailsLogs(Protocol):
    def logs(self, job: Job, replica: Replica, options: LogOptions, deadline: Deadline) -> Iterator[bytes]:
        """One replica's raw output, as it comes.

        When following: wait for it to start, reconnect without repeats, and end when the replica does.
        """


@runtime_checkable
class OpensShell(Protocol):
    def shell(self, target: Target, replica: Replica | None) -> int:
        """Give standard input and output to a shell there, and return its exit code."""


@runtime_checkable
class MountsVolumes(Protocol):
    def look_for_volumes(self, names: Sequence[str], deadline: Deadline) -> None:
        """Learn what `plan` needs to mount these, or to reject the task. Only then is it given any."""


@runtime_checkable
class RunsCommands(Protocol):
    def run_command(self, node: Node, command: Sequence[str], deadline: Deadline) -> str:
        """Run a short command on a rented machine, and return its output. Raise unless it exits with 0."""


@runtime_checkable
class Describes(Protocol):
    def describe(self, target: Target, deadline: Deadline) -> Details: ...


@runtime_checkable
class ShowsManifest(Protocol):
    def manifest(self, target: Target, replica: Replica | None, deadline: Deadline) -> object:
        """The source's own object, as JSON data. gpufleet masks variables' values and user data in it."""


@runtime_checkable
class Diagnoses(Protocol):
    def checks(self, deadline: Deadline) -> Iterable[Check]:
        """For `gpufleet doctor`: what was found and what the user may do. It changes nothing."""
