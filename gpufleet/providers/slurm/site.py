"""What seldom changes: the cluster's configuration, who the user is there, and their accounts and limits."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from gpufleet.providers.slurm import notation
from gpufleet.providers.slurm.commands import Reply
from gpufleet.providers.slurm.gres import GPU, Gres, parse
from gpufleet.providers.slurm.records import Partition, Reservation

USER_COLUMNS = (
    "DefaultAccount,AdminLevel,Coordinators,Cluster,Account,Partition,QOS,DefaultQOS,MaxWall,MaxTRES"
)
QOS_COLUMNS = "Name,Flags,MaxWall,MaxTRES,MaxTRESPU,GrpTRES,MaxJobsPU"
_KEPT_MEMORY = re.compile(r"^NodeName=(\S+) .*? MemSpecLimit=([0-9]+)", re.M)


class Limits(NamedTuple):
    """Of a QOS or an association. Of the TRES, only GPUs are kept."""

    title: str  # "QOS small"
    seconds: int | None = None
    per_job: Sequence[Gres] = ()
    per_user: Sequence[Gres] = ()
    in_all: Sequence[Gres] = ()
    jobs_per_user: int | None = None
    flags: Sequence[str] = ()


class Association(NamedTuple):
    account: str
    partition: str
    qos: Sequence[str]
    default_qos: str
    limits: Limits
    parents: Sequence[str]  # accounts


class Site(NamedTuple):
    login: str = ""
    uid: str = ""
    groups: Sequence[str] = ()
    home: str = ""
    config: Mapping[str, str] = {}
    runtimes: Sequence[str] = ()
    kept_mib: Mapping[str, int] = {}  # by node, the memory that no job is given
    default_account: str = ""
    admin_level: str = ""
    coordinates: Sequence[str] = ()  # accounts
    associations: Sequence[Association] | None = None  # None where they cannot be read
    qos: Mapping[str, Limits] = {}
    accounts_error: str | None = None

    @property
    def cluster(self) -> str:
        return self.config.get("ClusterName", "cluster")

    @property
    def identity(self) -> str | None:
        """Many clusters are just called `cluster`."""
        controller = self.config.get("SlurmctldHost[0]")
        return controller and f"slurm {self.cluster} {controller}:{self.config.get('SlurmctldPort')}"

    @property
    def version(self) -> tuple[int, ...]:
        return tuple(map(notation.count, self.config.get("SLURM_VERSION", "20.11").split(".")[:2]))

    @property
    def keeps_accounts(self) -> bool:
        return self.has("AccountingStorageType", "slurmdbd")

    @property
    def is_administrator(self) -> bool:
        runs_slurm = self.config.get("SlurmUser", "").partition("(")[0] == self.login
        return self.uid == "0" or runs_slurm or self.admin_level == "Administrator"

    @property
    def is_operator(self) -> bool:
        return self.is_administrator or self.admin_level == "Operator"

    @property
    def counts_memory(self) -> bool:
        return self.has("SelectTypeParameters", "memory") or not self.config

    def has(self, key: str, word: str) -> bool:
        return word in self.config.get(key, "").lower()

    def hides(self, what: str) -> bool:
        return self.has("PrivateData", what) and not self.is_operator

    def enforces(self, what: str) -> bool:
        return self.has("AccountingStorageEnforce", what)

    def association(self, account: str | None, partition: str) -> Association | None:
        name = (account or self.default_account).lower()
        own = [it for it in self.associations or () if it.account == name and it.partition in ("", partition)]
        return max(own, key=lambda it: it.partition, default=None)

    def why_closed(self, partition: Partition) -> str | None:
        """To this user, under any of their accounts. A phrase that follows the partition's name."""
        if (state := partition.fields.get("State", "UP")) != "UP":
            return {"DRAIN": "takes no new jobs"}.get(state, f"is {state.lower()}")
        if partition.fields.get("RootOnly") == "YES" and self.uid != "0":
            return "is only for root"
        groups, is_hidden = partition.listed("AllowGroups"), partition.fields.get("Hidden") == "YES"
        is_member = self.is_administrator or not set(groups).isdisjoint(self.groups)
        if groups and not (is_member and (partition.is_shown or is_hidden)):
            return f"is only for the group {', '.join(groups)}"
        if self.associations is None or not self.enforces("associations"):
            return None
        usable = [it for it in self.associations if it.partition in ("", partition.name)]
        if not (usable := [it for it in usable if admits(partition, "Accounts", it.account, *it.parents)]):
            return "admits none of your accounts"
        has_qos = any(admits(partition, "Qos", qos) for it in usable for qos in it.qos)
        return None if has_qos or not self.enforces("qos") else "admits none of your QOS"

    def may_use(self, reservation: Reservation) -> bool:
        accounts = [name for it in self.associations or () for name in (it.account, *it.parents)]
        lists = (
            (reservation.users, [self.login]),
            (reservation.accounts, accounts),
            (reservation.groups, self.groups),
        )
        verdicts = [_is_on(listed, own) for listed, own in lists if listed]
        return bool(verdicts) and all(verdicts) and not reservation.is_maintenance


def admits(partition: Partition, kind: str, *names: str) -> bool:
    allowed, denied = partition.listed(f"Allow{kind}"), partition.listed(f"Deny{kind}")
    return not set(names).isdisjoint(allowed) if allowed else set(names).isdisjoint(denied)


def read_site(reply: Reply, earlier: Site) -> Site:
    """While the accounts cannot be read, the earlier ones stand."""
    login, uid, groups, home = (*reply.text("login").split("\n"), "", "", "")[:4]
    settings = (line.partition("=") for line in reply.text("config").splitlines())
    site = earlier._replace(
        login=login,
        uid=uid,
        groups=groups.split(),
        home=home,
        config={key.strip(): value.strip() for key, _, value in settings if value} or earlier.config,
        runtimes=reply.text("runtimes").split(),
        kept_mib={node: int(mib) for node, mib in _KEPT_MEMORY.findall(reply.text("kept_memory"))},
    )
    if not site.keeps_accounts or (error := reply.error("user") or reply.error("qos")):
        return site._replace(accounts_error=error if site.keeps_accounts else None)
    rows = [row for row in _rows(reply.text("user"), USER_COLUMNS) if row[3] in (site.cluster.lower(), "")]
    default_account, admin_level, coordinates = rows[0][:3] if rows else ("", "", "")
    lineages = {row[0]: row[1].split("/") for row in _rows(reply.text("lineage"), "Account,Lineage")}
    associations = [
        Association(
            account,
            partition,
            qos.split(","),
            default_qos or (qos if "," not in qos else "normal"),
            Limits(f"account {account}", notation.seconds(wall), _gpus(per_job)),
            lineages.get(account, ()),
        )
        for account, partition, qos, default_qos, wall, per_job in (row[4:] for row in rows if row[4])
    ]
    limits = {row[0]: _qos(*row) for row in _rows(reply.text("qos"), QOS_COLUMNS)}
    return site._replace(
        default_account=default_account,
        admin_level=admin_level,
        coordinates=notation.items(coordinates),
        associations=associations,
        qos=limits,
        accounts_error=None,
    )


def _qos(name: str, flags: str, wall: str, per_job: str, per_user: str, in_all: str, jobs: str) -> Limits:
    gpus = _gpus(per_job), _gpus(per_user), _gpus(in_all)
    return Limits(
        f"QOS {name}", notation.seconds(wall), *gpus, notation.count(jobs) or None, flags.split(",")
    )


def _rows(text: str, columns: str) -> Iterator[list[str]]:
    return (line.split("|") for line in text.splitlines() if line.count("|") == columns.count(","))


def _gpus(tres: str) -> tuple[Gres, ...]:
    return tuple(it for it in parse(tres) if it.name == GPU)


def _is_on(listed: Sequence[str], own: Sequence[str]) -> bool:
    if listed[0].startswith("-"):
        return not own or any(f"-{name}" not in listed for name in own)
    return not set(listed).isdisjoint(own)
