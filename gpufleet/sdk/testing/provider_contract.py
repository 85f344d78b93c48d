"""The contract tests that only read."""

import math
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import pytest

from gpufleet.catalogs.gpus import matches
from gpufleet.deadline import Deadline
from gpufleet.model import OWNED_TIER, Check, Details, Inventory, Offer, Plan, Pool, Reading, Task
from gpufleet.sdk import protocols
from gpufleet.sdk.actions import BUILT_IN, ActionSpec
from gpufleet.sdk.protocols import Provider
from gpufleet.sdk.testing import rules
from gpufleet.sdk.testing.calls import Watch, no_requests, result_of, result_or_none
from gpufleet.secret import MASK, Secret, redact
from gpufleet.threads import begin

T = TypeVar("T")

# The first process of a container ignores SIGTERM, unless it has a trap.
_UNTIL_ENDED = "trap exit TERM; echo started; sleep 600 & wait"
_SHORT_SECONDS = 0.3
_CHANGES_SECONDS = 1  # how long a watch is read after its first inventory
_ROWS_DESCRIBED = 5  # of each kind


class ProviderContract:
    # What is planned. Replace it if the provider would reject it, as for having no image.
    task = Task(name="gpufleet-contract", gpus=1, command=("sh", "-c", _UNTIL_ENDED))
    pool_name: str | None = None  # where it is planned; None is the first pool that is not spot
    plugin_actions: Sequence[ActionSpec] = ()  # the plugin's own: `plugin.actions`
    call_seconds: float = 120  # for one call to a healthy source
    grace_seconds: float = 10  # for a call to end after its deadline has

    @pytest.fixture
    def provider(self) -> Provider[Any]:
        raise NotImplementedError("Override the fixture `provider` to build yours")

    @pytest.fixture
    def hung_provider(self) -> Provider[Any]:
        pytest.skip("needs the fixture `hung_provider`, whose source accepts connections and never answers")

    @pytest.fixture
    def inventory(self, provider: Provider[Any]) -> Iterator[Inventory]:
        with closing(provider):
            inventory = self.call(provider.inventory)
            rules.check_shape(inventory, Inventory)
            assert rules.rows_of(inventory), "the source needs a node or a job, or nothing can be checked"
            yield inventory

    def test_records_keep_the_rules(self, provider: Provider[Any], inventory: Inventory) -> None:
        rules.check_inventory(provider, inventory, self.plugin_actions)
        assert not inventory.loading, "only `watch` may yield an inventory that is still loading"

    def test_ids_are_the_same_on_other_threads_and_in_a_later_run(
        self, provider: Provider[Any], inventory: Inventory
    ) -> None:
        with closing(_restarted(provider)) as later:
            listings = [begin(partial(self.call, one.inventory)) for one in (provider, provider, later)]
            for listing in listings:
                assert rules.ids_of(listing.result()) == rules.ids_of(inventory), "ids must be stable"

    def test_the_account_is_stable_holds_no_secret_and_needs_no_request(
        self, provider: Provider[Any], inventory: Inventory
    ) -> None:
        with no_requests("building a provider, and `account`,"):
            later = _restarted(provider)
            account = later.account()
        later.close()
        assert isinstance(account, str)
        assert account, "the account is empty"
        assert account == provider.account(), "the account must be stable"
        is_masked = redact(account) != account
        assert not is_masked, "the account holds a secret"

    def test_an_ended_deadline_gives_an_error_or_the_truth(
        self, provider: Provider[Any], inventory: Inventory
    ) -> None:
        cancelled = Deadline()
        cancelled.cancel()
        for deadline in (Deadline(0), cancelled):
            outcome = begin(partial(provider.inventory, deadline))
            listing = result_or_none(outcome, self.grace_seconds, "inventory, after its deadline,")
            assert listing is None or listing.partial or rules.ids_of(listing) == rules.ids_of(inventory), (
                "a listing that was cut short must raise, or be partial"
            )

    @pytest.mark.parametrize("ending", ["time", "cancellation"])
    def test_a_hung_source_is_given_up_on(self, hung_provider: Provider[Any], ending: str) -> None:
        deadline = Deadline(_SHORT_SECONDS if ending == "time" else None)
        with closing(hung_provider):
            outcome = begin(partial(hung_provider.inventory, deadline))
            if deadline.wait(_SHORT_SECONDS) and ending == "cancellation":
                deadline.cancel()
            listing = result_or_none(outcome, self.grace_seconds, f"inventory, after its {ending},")
        assert listing is None or listing.partial, "a source that did not answer must raise, or be partial"

    def test_a_watch_agrees_with_a_listing_and_ends_when_cancelled(
        self, provider: Provider[Any], inventory: Inventory
    ) -> None:
        with self._watching(require(provider, protocols.Watches)) as watch:
            watch.wait_until(lambda: watch.first, self.call_seconds)
            watch.wait_until(lambda: watch.yields_changes, _CHANGES_SECONDS)
        assert watch.first, f"the watch never finished loading: {watch.outcome.exception()}"
        rules.check_inventory(provider, watch.first, self.plugin_actions)
        assert watch.first.partial or rules.ids_of(watch.first) == rules.ids_of(inventory), (
            "the watch disagrees"
        )

    def test_readings_are_of_the_cards_that_were_asked_for(
        self, provider: Provider[Any], inventory: Inventory
    ) -> None:
        meter = require(provider, protocols.ReadsLoad)
        nodes = [node for node in inventory.nodes if node.has_gpus and node.status == "ready"][:1]
        for reading in self.call(lambda deadline: list(meter.readings(nodes, deadline))):
            rules.check_shape(reading, Reading)
            rules.check_measurements(reading, reading.node)
            assert reading.node in [node.id for node in nodes], f"{reading.node!r} was not asked for"
            cards = nodes[0].cards
            assert cards is None or reading.index in [card.index for card in cards], "there is no such card"

    def test_offers_keep_the_rules(self, provider: Provider[Any], inventory: Inventory) -> None:
        offers = self.call(require(provider, protocols.Sells).offers)
        assert offers, "there are no offers: list sold-out machines too"
        rules.check_offers(provider, offers, inventory.pools)

    def test_a_plan_changes_nothing_and_shows_no_secret(
        self, provider: Provider[Any], inventory: Inventory
    ) -> None:
        launcher = require(provider, protocols.Launches)
        if not (inventory.pools or hasattr(provider, "queues")):
            pytest.skip("the provider lists no pool to launch into")
        value, launch_id = secrets.token_hex(16), secrets.token_hex(6)
        task = msgspec.structs.replace(self.task, secrets={"CONTRACT_TOKEN": Secret(value)})
        offer, files = self.offer(provider, inventory), _files_of(provider)
        with no_requests("`plan`"):
            plan = launcher.plan(task, offer, launch_id)
        assert _files_of(provider) == files, "`plan` wrote a file"
        assert isinstance(plan, Plan)
        assert (plan.launch_id, plan.offer.id) == (launch_id, offer.id), "the plan is of another launch"
        shown = msgspec.json.encode([plan.request, plan.warnings, plan.changes], enc_hook=_masked).decode()
        assert value not in shown, "the plan shows a secret: keep it as a Secret until it is sent"
        assert rules.ids_of(self.call(provider.inventory)) == rules.ids_of(inventory), "`plan` made something"

    def test_notes_details_and_checks_are_well_formed_and_change_nothing(
        self, provider: Provider[Any], inventory: Inventory
    ) -> None:
        with no_requests("the notes of an action, such as `teardown_notes`,"):
            for action in (*BUILT_IN, *self.plugin_actions):
                for row in rules.rows_of(inventory):
                    if action.name in row.actions:
                        rules.check_notes(action.notes(provider, row))
        if isinstance(provider, protocols.Describes):
            some = Inventory(nodes=inventory.nodes[:_ROWS_DESCRIBED], jobs=inventory.jobs[:_ROWS_DESCRIBED])
            for row in rules.rows_of(some):
                rules.check_shape(self.call(partial(provider.describe, row)), Details)
        if isinstance(doctor := provider, protocols.Diagnoses):
            for check in self.call(lambda deadline: list(doctor.checks(deadline))):
                rules.check_shape(check, Check)
        assert rules.ids_of(self.call(provider.inventory)) == rules.ids_of(inventory), "rows came or went"

    def call(self, method: Callable[[Deadline], T], seconds: float | None = None) -> T:
        """As the fleet calls a provider: on another thread, with a deadline."""
        seconds = seconds or self.call_seconds
        return result_of(begin(partial(method, Deadline(seconds))), seconds + self.grace_seconds, f"{method}")

    def offer(self, provider: Provider[Any], inventory: Inventory) -> Offer:
        """What `task` is planned on: the pool's cheapest machine that fits, or its own nodes."""
        gpus, wanted = math.ceil(self.task.gpus), self.task.gpu_model
        pool = self._pool(provider, inventory)
        name = pool.name if inventory.pools else None
        if not pool.rents:
            nodes = [node for node in inventory.nodes if not node.pools or name in node.pools]
            nodes = [node for node in nodes if matches(wanted, node.gpu_model)]
            model = max(nodes, key=lambda node: node.counts.free).gpu_model if nodes else wanted
            return Offer(
                provider=provider.name,
                key=model or "",
                gpu_model=model,
                gpus=gpus,
                tier=OWNED_TIER,
                pool=name,
            )
        priced = [
            offer
            for offer in self.call(partial(require(provider, protocols.Sells).offers, gpus=gpus))
            if offer.gpus >= gpus and matches(wanted, offer.gpu_model) and offer.available is not False
            if offer.pool in (None, name) and (offer.tier == "spot") == (pool.payment == "spot")
            if offer.price_per_hour
        ]
        assert priced, "no offer with a price is in stock for `task`"
        return msgspec.structs.replace(min(priced, key=lambda offer: offer.price_per_hour or 0), pool=name)

    def _pool(self, provider: Provider[Any], inventory: Inventory) -> Pool:
        implied = Pool(payment="rented" if isinstance(provider, protocols.Sells) else "owned")
        pools = [pool for pool in inventory.pools or [implied] if self.pool_name in (None, pool.name)]
        assert pools, f"the provider lists no pool named {self.pool_name!r}"
        return min(pools, key=lambda pool: pool.payment == "spot")

    @contextmanager
    def _watching(self, provider: Any) -> Iterator[Watch]:
        watch = Watch(provider, lambda listing: rules.check_inventory(provider, listing, self.plugin_actions))
        try:
            yield watch
        finally:
            watch.deadline.cancel()
        result_or_none(watch.outcome, self.grace_seconds, "a cancelled watch")


def require(provider: Any, protocol: Callable[..., T]) -> T:
    """The provider as one of its optional protocols. Without that, the test is skipped."""
    if not isinstance(provider, protocol):  # type: ignore[arg-type]
        pytest.skip(f"the provider does not implement {protocol.__name__}")
    return provider  # type: ignore[no-any-return]


def _restarted(provider: Provider[Any]) -> Provider[Any]:
    return type(provider)(provider.name, provider.settings, provider.folders)


def _files_of(provider: Provider[Any]) -> set[Path]:
    return {path for folder in (provider.folders.state, provider.folders.cache) for path in folder.rglob("*")}


def _masked(value: object) -> str:
    assert isinstance(value, Secret), f"a plan's request is JSON data, but it holds {value!r}"
    return MASK
