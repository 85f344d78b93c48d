"""`gpufleet join`."""

import signal
import socket
from argparse import Namespace
from contextlib import suppress

from gpufleet.cli import exit_codes
from gpufleet.cli.console import say
from gpufleet.deadline import Deadline
from gpufleet.errors import UsageError
from gpufleet.providers.ssh.joined.tunnel import Tunnel


def join(arguments: Namespace) -> int:
    if arguments.demo or arguments.read_only:
        raise UsageError(
            "`join` opens a real way into this machine, so it takes neither --demo nor --read-only"
        )
    name = arguments.machine or socket.gethostname().partition(".")[0].lower()
    tunnel = Tunnel(arguments.bastion, name, arguments.port, arguments.heartbeat, say)
    for ending in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(ending) != signal.SIG_IGN:  # as under nohup
            signal.signal(ending, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        tunnel.keep_open(Deadline())
    return exit_codes.OK
