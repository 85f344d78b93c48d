"""Volumes and reservations that cannot be read are not taken to cost nothing."""

import json
import math

import pytest

from gpufleet.errors import ProviderError
from gpufleet.sdk.cloud import Periodic, uncounted
from tests.fakes.aws import OTHER_REGION, REGION
from tests.support.renting import soon
from tests.support.spending import configure, next_run


@pytest.mark.parametrize("status", [403, 500])
@pytest.mark.parametrize(
    ("name", "operation", "what"),
    [
        ("runpod", "list_volumes", "network volumes"),
        ("lambda_cloud", "list_filesystems", "filesystems"),
        ("vast", "list_volumes", "volumes"),
    ],
)
def test_unread_volumes_are_a_problem_of_unknown_cost(
    request, home, run, brisk, name, operation, what, status
):
    cloud = request.getfixturevalue(name)
    configure(home, cloud)
    cloud.fail(operation, status, times=math.inf)
    (problem,) = json.loads(run("--once", "--view", "problems", "--format", "json").out)["problems"]
    assert (problem["kind"], problem["cost_per_hour"]) == ("uncounted", None)
    assert problem["message"].startswith(f"Cannot read {what}, which may be billing: ")
    cloud.heal()
    assert not next_run().problems


def test_a_key_that_is_limited_on_purpose_still_passes_a_check(pods, run):
    pods.fail("list_volumes", 403, times=math.inf)
    assert "uncounted" in run("--once", "--view", "problems").out
    assert run("--check").out == ""


def test_aws_names_the_region_and_the_right_that_is_missing(aws, folders):
    aws.denied = {(OTHER_REGION, "ec2:DescribeCapacityReservations")}
    inventory = aws.provider(folders, regions=[REGION, OTHER_REGION]).inventory(soon())
    assert inventory.partial is None
    assert inventory.uncounted.startswith(f"Cannot read capacity reservations in {OTHER_REGION}, which may")
    assert "ec2:DescribeCapacityReservations" in inventory.uncounted


def answering(*outcomes):
    left = list(outcomes)

    def fetch(deadline):
        if isinstance(outcome := left.pop(0), Exception):
            raise outcome
        return outcome

    return Periodic(0, fetch, [])


def test_an_earlier_reading_stands_in():
    volumes, reported = answering(ProviderError("down"), ["one"], ProviderError("down")), []
    for _ in range(3):
        volumes.refresh(soon())
        reported.append(uncounted({"volumes": volumes}))
    assert reported == ["Cannot read volumes, which may be billing: down", None, None]
    assert volumes.value == ["one"]


def test_many_lists_are_one_short_sentence():
    lists = {f"v{number}": answering(ProviderError("down")) for number in range(34)}
    for one in lists.values():
        one.refresh(soon())
    assert uncounted(lists) == "Cannot read v0, v1, v2 and 31 more, which may be billing: down"
