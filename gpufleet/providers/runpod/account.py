"""What the account has beside its pods: credit and network volumes."""

from collections.abc import Sequence
from contextlib import suppress

from msgspec.structs import replace

from gpufleet.providers.runpod.api import list_all
from gpufleet.providers.runpod.catalog import network_volume_per_hour
from gpufleet.providers.runpod.pods import Pod
from gpufleet.sdk import Credit, Deadline, Node, ProviderError, Volume
from gpufleet.sdk.http import Api, Fields, read_each


def read_credit(api: Api, deadline: Deadline) -> Credit | None:
    """None for an account that pays afterwards."""
    reply = api.read("/billing/balance", deadline)
    balance, spend = reply["balanceAmount"].number, None
    if balance is None or reply["billingMode"].text == "POSTPAID":
        return None
    with suppress(ProviderError):  # Organisations may not read it.
        spend = api.read("/account/limits", deadline)["spendRate"]["current"].amount
    return Credit(balance=balance, spend_per_hour=spend)


def with_spend(credit: Credit, billing: Sequence[Node | Volume]) -> Credit:
    """RunPod's own figure includes Serverless, but is older than the listing and not always given."""
    listed = sum(each.cost_per_hour or 0 for each in billing)
    return replace(credit, spend_per_hour=max(listed, credit.spend_per_hour or 0) or None)


def with_attachment(volumes: Sequence[Volume], pods: Sequence[Pod], *, only_pods: bool) -> list[Volume]:
    """A volume that no pod has may still be an endpoint's, unless the account has `only_pods`."""
    mounted = {key for pod in pods for key in pod.network_volumes}
    otherwise = False if only_pods else None
    return [replace(volume, attached=volume.key in mounted or otherwise) for volume in volumes]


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
