"""Leases that a team shares through a store."""

import threading
from datetime import timedelta

import pytest

from gpufleet.errors import FleetError
from gpufleet.threads import in_parallel
from tests.lab.postgres import PASSWORD
from tests.support.renting import soon
from tests.support.spending import LAUNCH, said_of, states


@pytest.fixture
def box(runpod):
    return runpod.add_machine("box")


@pytest.mark.slow
def test_a_lease_that_a_teammate_extended_holds_against_its_first_owner(ann, bob, runpod, clock):
    ann(*LAUNCH, "--lease", "1h")
    assert bob.row("train")["lease_set_by"] == "ann"
    bob("lease", "train", "7d", "--yes")
    clock.skip(hours=2)
    assert ann.reap() == [] == ann.reap(as_watcher=True)
    assert len(runpod.machines) == 1
    theirs, ours = bob.row("train"), ann.row("train")
    assert (ours["lease_set_by"], ours["lease_expires_at"]) == ("bob", theirs["lease_expires_at"])
    clock.skip(days=7)
    assert states(ann.reap()) == ["gone"]
    assert not runpod.machines
    assert bob.reap() == []


def test_changing_a_teammates_lease_says_so_first(ann, bob, box):
    ann("lease", "box", "1h", "--yes")
    assert "ann set its lease, to end at" in bob("lease", "box", "2h", "--yes").err
    assert "set its lease" not in bob("lease", "box", "3h", "--yes").err
    bob("lease", "box", "off", "--yes")
    assert "bob took its lease off" in ann("lease", "box", "2h", "--yes").err
    assert [it["actor"] for it in ann.events("--filter", "kind:lease")] == ["ann", "bob", "bob", "bob", "ann"]


def test_a_lease_that_was_taken_off_ends_nothing(ann, bob, runpod, clock):
    ann(*LAUNCH, "--lease", "1h")
    bob("lease", "train", "off", "--yes")
    clock.skip(days=30)
    assert ann.reap() == [] == bob.reap(as_watcher=True)
    assert ann.row("train")["lease_expires_at"] is None


def test_nobody_lends_their_key_to_a_teammates_order(ann, bob, box, runpod, clock):
    ann("lease", "box", "7d", "--yes")
    bob("lease", "box", "1h", "--yes")
    clock.skip(hours=2)
    assert ann.reap() == []
    assert "bob" in said_of(ann.look(), "lease")
    assert states(bob.reap()) == ["gone"]


@pytest.mark.parametrize(("enforce", "left"), [(None, []), ("name:dev-*", ["box"])])
def test_a_watcher_enforces_everyones_leases_within_its_filter(
    ann, member, store, runpod, clock, enforce, left
):
    for name in ("box", "dev-1"):
        runpod.add_machine(name)
        ann("lease", name, "1h", "--yes")
    clock.skip(hours=2)
    outcomes = member("robot", store, team={"enforce": enforce}).reap(as_watcher=True)
    assert [it.name for it in runpod.machines.values()] == left
    assert all("as ann set it" in it.message for it in outcomes)
    assert {it["actor"] for it in ann.events("--filter", "kind:down")} <= {"robot"}


def test_the_store_and_no_clock_decides_which_order_is_the_latest(ann, bob, box, runpod, clock):
    for user, ahead, seconds in ((ann, timedelta(minutes=30), 3600), (bob, timedelta(), 86400)):
        with user.fleet(lambda ahead=ahead: clock() + ahead) as fleet:
            fleet.leases.set(fleet.collect(120).nodes[0], seconds, soon())
    clock.skip(hours=3)
    assert ann.reap() == []
    assert ann.row("box")["lease_set_by"] == "bob"


def test_a_lease_is_read_again_just_before_it_is_enforced(ann, bob, box, runpod, clock):
    ann("lease", "box", "1h", "--yes")
    clock.skip(hours=2)
    with bob.fleet() as theirs:
        (target,) = theirs.collect(120).nodes
        runpod.fail("list_machines", hook=lambda call: extending.start() or extending.join())
        extending = threading.Thread(target=theirs.leases.set, args=(target, 86400, soon()))
        assert "gone" not in states(ann.reap())
    assert runpod.machines


def test_an_extension_that_comes_too_late_fails_aloud(ann, bob, box, runpod, clock):
    ann("lease", "box", "1h", "--yes")
    clock.skip(hours=2)
    said = []
    with bob.fleet() as theirs:
        (target,) = theirs.collect(120).nodes

        def extend(call):
            with pytest.raises(FleetError, match="already begun") as refusal:
                theirs.leases.set(target, 86400, soon())
            said.append(refusal)

        runpod.fail("terminate", hook=extend)
        assert states(ann.reap()) == ["gone"]
    assert said


def test_taking_off_a_lease_that_a_teammate_has_just_enforced_fails_aloud(ann, bob, box, runpod, clock):
    ann("lease", "box", "1h", "--yes")
    clock.skip(hours=2)
    with bob.fleet() as theirs:
        theirs.collect(120)
        (lease,) = theirs.store.journal.ledger.leases.values()
        assert states(ann.reap()) == ["gone"]
        with pytest.raises(FleetError, match="already begun"):
            theirs.leases.forget(lease)


def test_ten_users_at_once_leave_one_lease_that_all_agree_on(member, store, box, clock):
    users = [member(f"user{it}", store) for it in range(10)]
    fleets = [user.fleet() for user in users]
    orders = [(fleet, fleet.collect(120).nodes[0], 3600 * (1 + n)) for n, fleet in enumerate(fleets)]
    in_parallel(lambda it: it[0].leases.set(*it[1:], soon()), orders)
    for fleet in fleets:
        fleet.close()
    assert len({user.look().nodes[0].lease_expires_at for user in users}) == 1
    assert store.run("SELECT count(*) FROM leases") == [(1,)]


def test_private_leases_move_into_the_store_and_the_later_order_wins(member, store, runpod, clock):
    ann, bob = member("ann", None), member("bob", None)
    for name in ("box", "hers"):
        runpod.add_machine(name)
        assert "This lease is private" in ann("lease", name, "1h", "--yes").err
    bob("lease", "box", "7d", "--yes")
    for user in (bob, ann, bob, ann):
        user.configure(store).look()
    assert [bob.row(it)["lease_set_by"] for it in ("box", "hers")] == ["bob", "ann"]
    assert store.run("SELECT count(*) FROM leases") == [(2,)]
    clock.skip(hours=2)
    assert [(it.name, it.state) for it in ann.reap()] == [("hers", "gone")]


def test_leaving_the_team_does_not_bring_an_old_deadline_back(ann, bob, box, runpod, clock):
    ann("lease", "box", "1h", "--yes")
    bob("lease", "box", "7d", "--yes")
    clock.skip(hours=2)
    (outcome,) = ann.configure(None).reap()
    assert (outcome.state, len(runpod.machines)) == ("failed", 1)
    assert "store that this config does not name" in outcome.message


def spoil(store, how):
    if how == "away":
        return store.away()
    store.run("UPDATE meta SET value = '99' WHERE key IN ('version', 'oldest_reader')")
    return threading.Lock()


@pytest.mark.parametrize("how", ["away", "newer"])
def test_without_its_store_gpufleet_lists_and_tears_down_but_ends_no_lease(
    ann, box, store, runpod, clock, how
):
    ann("lease", "box", "1h", "--yes")
    with spoil(store, how):
        listed = ann("--view", "nodes")
        assert "box" in listed.out
        assert ("Upgrade gpufleet" if how == "newer" else "Cannot use the team's store") in listed.err
        assert PASSWORD not in listed.err
        assert "store" in ann("lease", "box", "7d", "--yes", expect=1).err
        assert "Nothing was launched" in ann(*LAUNCH, "--lease", "1h", expect=1).err
        assert "store" in ann("doctor", expect=1).out
        clock.skip(hours=2)
        assert states(ann.reap()) == ["failed"]
        assert list(runpod.machines) == [box.id]
        ann("down", "box", "--yes")
        assert not runpod.machines
    if how == "away":
        assert [it["kind"] for it in ann.events()] == ["lease", "down"]


def test_a_store_with_more_tables_and_a_higher_version_is_still_used(ann, bob, box, store):
    ann("lease", "box", "1h", "--yes")
    store.run("UPDATE meta SET value = '2' WHERE key = 'version'")
    store.run("CREATE TABLE later (key TEXT)")
    bob("lease", "box", "2h", "--yes")
    assert ann.row("box")["lease_set_by"] == "bob"
    assert store.run("SELECT value FROM meta WHERE key = 'version'") == [("2",)]


@pytest.mark.slow
def test_a_name_is_one_machine_in_the_whole_team_even_before_it_is_listed(ann, bob, runpod):
    ann(*LAUNCH)
    hidden, runpod.machines = runpod.machines, {}
    assert "ann has launched a machine named train" in bob(*LAUNCH, expect=1).err
    runpod.machines = hidden
    ann("down", "train", "--yes")
    bob(*LAUNCH)
    assert len(runpod.created) == 2
