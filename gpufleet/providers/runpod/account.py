"""What the account has beside its pods: credit and network volumes."""

from contextlib import suppress

from gpufleet.deadline import Deadline
from gpufleet.errors import ProviderError
from gpufleet.model import Credit, Volume
from gpufleet.providers.http.client import Api
from gpufleet.providers.http.fields import Fields, read_each
from gpufleet.providers.runpod.api import list_all
from gpufleet.providers.runpod.catalog import network_volume_per_hour


def read_credit(api: Api, deadline: Deadline) -> Credit | None:
    """None for an account that pays afterwards."""
    reply = api.read("/billing/balance", deadline)
    balance, spend = reply["balanceAmount"].number, None
    if balance is None or reply["billingMode"].text == "POSTPAID":
        return None
    with suppress(ProviderError):  # Organisations may not read it.
        spend = api.read("/account/limits", deadline)["spendRate"]["current"].amount
    return Credit(balance=balance, spend_per_hour=spend)


def list_volumes(api: Api, provider: str, deadline: Deadline) -> list[Volume]:
    def to_volume(key: str, record: Fields) -> Volume:
        size = record["size"].amount
        has_list_price = record["type"].text in (None, "STANDARD")
        return Volume(
            provider=provider,
            key=key,
            name=record["name"].text or key,
            attached=None,
            size_gb=size,
            region=record["dataCenter"].text,
            cost_per_hour=network_volume_per_hour(size) if size and has_list_price else None,
        )

    return read_each(list_all(api, "/network-volumes", "networkVolumes", deadline), to_volume)[0]
