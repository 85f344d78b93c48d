"""The `joined` provider. Everyone sees a machine's heartbeat; only those with a login on it connect to it."""

import getpass
import os
import shlex
import shutil
import sys
from collections.abc import Container, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from gpufleet.providers.ssh import HostSettings, rows
from gpufleet.providers.ssh.hosts import HostList
from gpufleet.providers.ssh.joined import FORGET, shared_folder
from gpufleet.providers.ssh.joined.registry import Machine, folder_of, read_machine, read_machines
from gpufleet.providers.ssh.polling import LastSeen
from gpufleet.providers.ssh.provider import HostsProvider
from gpufleet.sdk import (
    Check,
    Deadline,
    Details,
    Fact,
    Inventory,
    Node,
    Offer,
    Plan,
    Pool,
    ProviderError,
    Rejected,
    Target,
    Task,
)
from gpufleet.sdk.ssh.connection import Route, path_option
from gpufleet.sdk.ssh.probe import HostInfo

# The machine is a colleague's, so it is lent none of the user's credentials, whatever the SSH config says.
_DISTRUST = (
    "StrictHostKeyChecking=yes",
    f"GlobalKnownHostsFile={os.devnull}",
    "VerifyHostKeyDNS=no",
    "NoHostAuthenticationForLocalhost=no",
    "UpdateHostKeys=no",
    "CheckHostIP=no",
    "ForwardAgent=no",
    "ForwardX11=no",
    "GSSAPIDelegateCredentials=no",
    "ClearAllForwardings=yes",
)


class JoinedProvider(HostsProvider[HostSettings]):
    def account(self) -> str:
        return f"joined:{shared_folder()}"

    def plan(self, task: Task, offer: Offer, launch_id: str) -> Plan:
        machine = _machine(offer.pool or "")
        if not machine.is_alive:
            raise Rejected(f"{machine.name} is down: its last heartbeat was at {_time_of(machine)}")
        plan = super().plan(replace(task, queue=None, region=None), offer, launch_id)
        warning = (
            f"{machine.name} was joined by {machine.login}, who can read the task's files and secrets there"
        )
        return replace(plan, task=task, warnings=(*plan.warnings, warning))

    def describe(self, target: Target, deadline: Deadline) -> Details:
        machine = _machine(target.key if isinstance(target, Node) else target.handle.node_key)
        info = self._poller.state(machine.name).info if machine.is_alive else None
        info = info or (machine.heartbeat.report if machine.heartbeat else HostInfo())
        if not isinstance(target, Node):
            return rows.details_of_job(target, info)
        own = [
            Fact(label="Joined by", value=machine.login),
            Fact(label="Last heartbeat", value=_time_of(machine)),
        ]
        return Details(facts=[*own, *rows.details_of_host(info).facts])

    def checks(self, deadline: Deadline) -> Iterator[Check]:
        machines = read_machines()
        self._poller.refresh(
            [name for name in machines if machines[name].is_alive], deadline, wait_for_all=True
        )
        if not machines:
            yield Check(outcome="ok", finding="No machine has joined yet")
        for name, machine in machines.items():
            state = self._poller.state(name)
            if not machine.is_alive:
                fix = f"Start `gpufleet join` on it, or remove it with `gpufleet forget {name}`."
                yield Check(
                    outcome="failed", finding=f"{name}: no heartbeat since {_time_of(machine)}", fix=fix
                )
            elif state.info is None:
                cause = (state.error or "it does not answer").replace("`ssh ", "`gpufleet ssh ")
                finding = f"{name} is listed, but you cannot launch on it: {cause}"
                yield Check(outcome="warning", finding=finding, fix=f"Ask {machine.login} for a login on it.")
            else:
                yield Check(outcome="ok", finding=f"{name}: joined by {machine.login}, and you can log in")

    def forget(self, node: Node) -> str:
        try:
            with suppress(FileNotFoundError):
                shutil.rmtree(folder_of(node.key))
        except OSError as error:
            raise Rejected(
                f"Cannot remove {node.name}: {error.strerror}", f"Ask {node.owner}, who joined it, or root."
            ) from error
        return f"{node.name} is removed."

    def _hosts(self) -> HostList:
        return HostList([name for name, it in read_machines().items() if self._is_probed(it)], [])

    def _hosts_for(self, plan: Plan) -> Sequence[str]:
        return [plan.offer.pool or ""]

    def _is_probed(self, machine: Machine) -> bool:
        """Failed logins from every teammate's dashboard would fill its log, or get them all banned."""
        return machine.is_alive and self._has_login(machine)

    def _has_login(self, machine: Machine) -> bool:
        jobs = machine.heartbeat.report.jobs if machine.heartbeat else ()
        has_login = self._poller.state(machine.name).seen or any(
            job.login == getpass.getuser() for job in jobs
        )
        return bool(has_login)

    def _route(self, name: str) -> Route:
        folder = folder_of(_machine(name).name)
        relay = [sys.executable, "-I", "-S", str(Path(__file__).with_name("relay.py")), str(folder / "sshd")]
        options = (
            f"ProxyCommand={shlex.join(relay).replace('%', '%%')}",
            f"HostKeyAlias=gpufleet-joined-{name}",
            path_option("UserKnownHostsFile", folder / "known_hosts"),
        )
        forget_key = f"have it removed with `gpufleet forget {name}` and joined again"
        return Route(name, (*options, *_DISTRUST), self.settings.ssh_config, forget_key=forget_key)

    def _inventory(self, hosts: HostList, late: Container[str] = ()) -> Inventory:
        machines = read_machines()
        pools = [Pool(name=name, by_name=True, queues=self.settings.queue) for name in machines]
        return self._listing(
            [self._rows_of_machine(it, late=it.name in late) for it in machines.values()], pools
        )

    def _rows_of_machine(self, machine: Machine, *, late: bool) -> rows.Rows:
        name, state, is_probed = machine.name, self._poller.state(machine.name), self._is_probed(machine)
        if is_probed and state.info and not late:
            found = self._rows_of(name, late=False)
        else:
            try:
                found = self._from_heartbeat(machine)
            except (ValueError, OverflowError, OSError):  # A time that no calendar has, say.
                found = self._from_heartbeat(machine._replace(heartbeat=None))
            if is_probed:  # The user's latest job may be newer than the heartbeat.
                found = found._replace(unread=state.error or f"No answer yet from {name}")
            elif not self._has_login(machine):  # A colleague's desk that is switched off fails no script.
                found = found._replace(unread=None)
        actions = found.node.actions | {FORGET.name}
        node = replace(
            found.node, pools=(name,), owner=machine.login, address=None, ssh=None, actions=actions
        )
        return found._replace(node=node)

    def _from_heartbeat(self, machine: Machine) -> rows.Rows:
        name, rates = machine.name, self.settings.rates
        if machine.heartbeat is None:
            return rows.unreachable_rows(
                self.name, name, None, f"{name} has sent no heartbeat that this gpufleet can read", rates
            )
        info = machine.heartbeat.report
        # Those rights are of the login that runs `join`.
        info = replace(info, jobs=tuple(replace(job, endable=False, sudo=False) for job in info.jobs))
        if machine.is_alive:
            return rows.reachable_rows(self.name, name, info, rates)
        seen = LastSeen(at=machine.heard_at, info=info)
        return rows.unreachable_rows(self.name, name, seen, f"{name} has missed three heartbeats", rates)


def _machine(name: str) -> Machine:
    if machine := read_machine(name):
        return machine
    raise ProviderError(f"No machine named {name} has joined")


def _time_of(machine: Machine) -> str:
    return f"{machine.heard_at:%Y-%m-%d %H:%M:%S} UTC"
