"""The commands that go into a job or a machine: ssh, cp and forward."""

import os
import shlex
import socket
import sys
from argparse import Namespace
from contextlib import ExitStack, suppress
from functools import partial

from gpufleet.cli import exit_codes
from gpufleet.cli.console import ProgressLine, say
from gpufleet.cli.session import interruptible, look_up, recalled, resolve_replica
from gpufleet.errors import Cancelled, FleetError, NotListed, UsageError
from gpufleet.fleet.actions.reach import LOOPBACK, Place, download, parse_ports, upload
from gpufleet.fleet.fleet import Fleet
from gpufleet.model import Node
from gpufleet.sdk.reach import Streams
from gpufleet.text import plain_name
from gpufleet.threads import spawn

READ_BYTES = 2**16


def ssh(fleet: Fleet, arguments: Namespace) -> int:
    fleet.actions.require_writable("open a shell")
    place, words = _place(fleet, arguments, arguments.name, as_shell=not arguments.program), arguments.program
    if not words:
        return fleet.actions.shell(place.target, place.replica)
    script = words[0] if len(words) == 1 else f"exec {shlex.join(words)}"
    try:
        with interruptible(fleet) as deadline:
            return fleet.reach.run(place, script, Streams(tty=os.isatty(0) and os.isatty(1)), deadline)
    except Cancelled:
        return exit_codes.INTERRUPTED


def cp(fleet: Fleet, arguments: Namespace) -> int:
    fleet.actions.require_writable("copy files")
    source, destination = _remote(arguments.source), _remote(arguments.destination)
    remote = source or destination
    if remote is None or (source and destination):
        fix = "Write the other as a local path; ./ before it lets that have a colon."
        raise UsageError("Exactly one of the two must be NAME:PATH", fix)
    try:
        place = _place(fleet, arguments, remote[0])
    except NotListed:
        if not (found := recalled(fleet, arguments, remote[0])):
            raise
        place = Place(found[0], arguments.rank)
    try:
        with interruptible(fleet) as deadline, ProgressLine(only_live=True) as progress:
            if source:
                sender = fleet.reach.sender(place, remote[1], of_its_job="/node/" not in remote[0])
                copied = download(sender, remote[1], arguments.destination, progress, deadline)
            else:
                copied = upload(
                    partial(fleet.reach.run, place), arguments.source, remote[1], progress, deadline
                )
    except Cancelled:
        return exit_codes.INTERRUPTED
    if copied.warning:
        say(f"warning: {copied.warning}")
    return exit_codes.OK


def forward(fleet: Fleet, arguments: Namespace) -> int:
    fleet.actions.require_writable("forward a port")
    pairs, place = list(map(parse_ports, arguments.ports)), _place(fleet, arguments, arguments.name)
    if arguments.stdio:
        return _forward_stdio(fleet, place, pairs[0][1])

    def report(error: FleetError) -> None:
        say(f"gpufleet: {error}")

    with interruptible(fleet) as deadline, ExitStack() as stack:
        for local, remote in pairs:
            port = stack.enter_context(fleet.reach.forwarding(place, local, remote, report))
            print(f"{LOOPBACK}:{port} -> {plain_name(place.target.name)}:{remote}", flush=True)
        say("Ctrl-C ends it.")
        while deadline.wait(60):
            pass
    return exit_codes.INTERRUPTED


def _forward_stdio(fleet: Fleet, place: Place, port: int) -> int:
    ours, theirs = socket.socketpair()

    def send() -> None:
        with suppress(OSError):
            while data := os.read(0, READ_BYTES):
                ours.sendall(data)
            ours.shutdown(socket.SHUT_WR)

    def receive() -> None:
        with ours, suppress(OSError):
            while data := ours.recv(READ_BYTES):
                sys.stdout.buffer.write(data)
                sys.stdout.buffer.flush()

    spawn(send, "stdin")
    receiving = spawn(receive, "stdout")
    try:
        with theirs, interruptible(fleet) as deadline:
            fleet.reach.carry(place, port, theirs, deadline)
    except Cancelled:
        return exit_codes.INTERRUPTED
    receiving.join()
    return exit_codes.OK


def _place(fleet: Fleet, arguments: Namespace, name: str, *, as_shell: bool = False) -> Place:
    """A launch's name means its job, and a machine's id the machine. --rank picks one of several."""
    snapshot = look_up(fleet, arguments, name)
    targets, replica = resolve_replica(fleet, snapshot, arguments, name, suggest=True)
    target, rank = targets[0], replica.rank if replica and arguments.rank is None else arguments.rank
    if isinstance(target, Node) and target.rented and rank is not None and rank < len(targets):
        target, rank = targets[rank], None
    inside = target if "/node/" in name else fleet.reach.job_on(target)
    return Place(target if as_shell and "shell" not in inside.actions else inside, rank)


def _remote(argument: str) -> tuple[str, str] | None:
    name, colon, path = argument.partition(":")
    return (name, path) if colon and name and not argument.startswith(("/", "./", "../", "~")) else None
