"""What `gpufleet doctor` says of an AWS account."""

from collections.abc import Callable, Iterator, Sequence

from gpufleet.providers.aws.account import Account
from gpufleet.providers.aws.api import Api, Operation
from gpufleet.providers.aws.launch import QUOTAS, quota_page
from gpufleet.providers.aws.region import try_each
from gpufleet.sdk import Check, Deadline, ProviderError
from gpufleet.sdk.text import counted
from gpufleet.sdk.threads import in_parallel

REGION_SECONDS = 10


def account_checks(account: Account, api: Api, deadline: Deadline) -> Iterator[Check]:
    try:
        home, *others = account.regions(deadline)
    except ProviderError as error:
        yield Check(outcome="failed", finding=error.cause, fix=error.fix or None)
        return
    regions = counted(len(others) + 1, "region") if others else home
    yield Check(outcome="ok", finding=f"Logged in as {account.login}, for {regions}")

    def everywhere(name: str) -> Callable[[], object]:
        return lambda: _read_in_each([home, *others], api, name, deadline)

    readable = {
        "instances": lambda: api.read(Operation("DescribeInstances", home), deadline, MaxResults=5),
        "instance types": lambda: account.catalog.types(home, deadline),
        "prices": lambda: account.catalog.prices(home, deadline),
        "spot prices": lambda: account.catalog.spot_prices(home, deadline),
        "disks": everywhere("DescribeVolumes"),
        "capacity reservations": everywhere("DescribeCapacityReservations"),
    }
    yield from in_parallel(lambda what: _can_read(what, readable[what]), readable)
    on_demand = [quota for (is_spot, _), quota in QUOTAS.items() if not is_spot]
    yield from in_parallel(lambda quota: _quota(api, home, *quota, deadline), on_demand)


def _read_in_each(regions: Sequence[str], api: Api, name: str, deadline: Deadline) -> None:
    """A policy can deny one region alone, and the listing leaves out what it cannot read of these."""
    with deadline.within(deadline.remaining(2 * REGION_SECONDS) / 2) as step:
        _, failed = try_each(regions, lambda region: api.read(Operation(name, region), step, MaxResults=5))
    if first := next(iter(failed.values()), None):
        raise ProviderError(f"in {', '.join(failed)}: {first.cause}", first.fix)


def _can_read(what: str, read: Callable[[], object]) -> Check:
    try:
        read()
    except ProviderError as error:
        finding = f"Cannot read {what}: {error.cause}"
        return Check(
            outcome="failed" if what == "instances" else "warning", finding=finding, fix=error.fix or None
        )
    return Check(outcome="ok", finding=f"Can read {what}")


def _quota(api: Api, region: str, name: str, code: str, deadline: Deadline) -> Check:
    try:
        operation = Operation("GetServiceQuota", region, "service-quotas")
        cpus = api.read(operation, deadline, ServiceCode="ec2", QuotaCode=code)["Quota"]["Value"].number
    except ProviderError as error:
        return Check(
            outcome="warning", finding=f'Cannot read the quota "{name}": {error.cause}', fix=error.fix or None
        )
    finding = f'The quota "{name}" in {region} is {"unknown" if cpus is None else f"{cpus:g} vCPUs"}'
    if cpus == 0:
        return Check(
            outcome="warning",
            finding=finding,
            fix=f"To launch one, ask for more at {quota_page(region, code)}",
        )
    return Check(outcome="ok", finding=finding)
