"""Which AWS account the credentials open, and its regions."""

import hashlib
import os
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from gpufleet.providers.aws import AwsSettings
from gpufleet.providers.aws.api import Api, Operation
from gpufleet.providers.aws.catalog import Catalog
from gpufleet.providers.aws.region import Region
from gpufleet.sdk import Deadline, Folders, ProviderError, Uncertain, write_private_file
from gpufleet.sdk.http import Fields

FIRST_REGION_SHARE = 0.3  # of a call's time
_SECOND_CHOICES = ("us-east-1", "us-west-2")  # which every commercial account has
_OTHER_PARTITIONS = ("cn-", "us-gov-", "us-iso", "eu-iso", "eusc-")


class Account:
    def __init__(self, provider: str, settings: AwsSettings, folders: Folders, api: Api) -> None:
        self._provider, self._settings, self._folders, self._api = provider, settings, folders, api
        self._path = folders.state / "account"
        self._lock = threading.Lock()
        self._session: Any = None  # the one that the rest is known of
        self._regions: dict[str, Region] = {}
        self.catalog = Catalog(api, folders.cache)
        self.id: str | None = None
        self.login = ""  # its ARN

    def fingerprint(self) -> str:
        """It follows the account and not the keys, which may change hourly. It makes no request.

        It also has the regions, since a machine in one that is no longer read must not count as gone.
        """
        last_login, last_id = "", ""
        with suppress(OSError, ValueError):
            last_login, last_id = ("", "") if self.id else self._path.read_text(encoding="ascii").split()
        account = self.id or (last_id if last_login == self._login_digest() else "")
        return _digest(self._settings.endpoint_url, account, sorted(set(self._settings.regions)))

    def regions(self, deadline: Deadline, *, anew_if_doubted: bool = False) -> dict[str, Region]:
        """The user's own first."""
        session = self._api.session(deadline, anew_if_doubted=anew_if_doubted)
        while not self._lock.acquire(timeout=0.05):
            deadline.check("AWS")
        try:
            if session is not self._session:
                self._identify(session, deadline)
            return self._regions
        finally:
            self._lock.release()

    def _identify(self, session: Any, deadline: Deadline) -> None:
        names, home = [*self._settings.regions], session.get_config_variable("region")
        asked, caller = self._caller(
            [home, *names, *([] if names or home.startswith(_OTHER_PARTITIONS) else _SECOND_CHOICES)],
            deadline,
        )
        if not (account := caller["Account"].text):
            raise Uncertain("AWS did not say which account this is", "Check endpoint_url and any proxy.")
        if not names:
            found = self._api.records(Operation("DescribeRegions", asked), "Regions", deadline)
            enabled = (it["RegionName"].text for it in found if it["OptInStatus"].text != "not-opted-in")
            names = [home, *sorted(filter(None, enabled))]
        if account != self.id:  # Zones are named anew for each account.
            self.catalog = Catalog(
                self._api, self._folders.cache / _digest(self._settings.endpoint_url, account)
            )
            self._regions = {}
        self._regions = {
            name: self._regions.get(name) or Region(self._provider, name, account, self._api, self.catalog)
            for name in names
        }
        self._session, self.id, self.login = session, account, caller["Arn"].text or account
        with suppress(OSError):
            write_private_file(self._path, f"{self._login_digest()} {account}".encode())

    def _caller(self, regions: Sequence[str], deadline: Deadline) -> tuple[str, Fields]:
        """From the first of two regions that answers, so that one which is down does not hide the rest."""
        first, *others = dict.fromkeys(regions)
        try:
            with deadline.within(deadline.remaining(60) * (FIRST_REGION_SHARE if others else 1)) as step:
                return first, self._api.read(Operation("GetCallerIdentity", first, "sts"), step)
        except ProviderError as error:
            if others and not deadline.ended:
                with suppress(ProviderError):
                    return others[0], self._api.read(
                        Operation("GetCallerIdentity", others[0], "sts"), deadline
                    )
            raise error from None

    def _login_digest(self) -> str:
        return _digest(self._settings.profile, *map(os.environ.get, ("AWS_PROFILE", "AWS_ACCESS_KEY_ID")))


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]
