"""Runs commands in forks of a process that has imported gpufleet and has no threads."""

import importlib
import os
import signal
from multiprocessing import Pipe

from gpufleet.cli import main as gpufleet
from gpufleet.fleet.actions import account_queue
from gpufleet.fleet.actions.launch import attempt
from gpufleet.sdk.cloud import rented


class Forker:
    def __init__(self, output):
        self.output = output
        self.pid = None
        self._pipe, theirs = Pipe()
        if os.fork() == 0:
            self._pipe.close()
            try:
                self._serve(theirs)
            finally:
                os._exit(0)
        theirs.close()

    def start(self, home, arguments, boot_seconds):
        self._pipe.send((str(home), arguments, boot_seconds))
        self.pid = self._pipe.recv()

    def finish(self):
        """The exit code, or minus the signal that ended it, and all that it printed."""
        return self._pipe.recv(), self.output.read_text()

    def _serve(self, pipe):
        for module in ("cli.launch", "cli.manage", "fleet.actions.launch"):
            importlib.import_module(f"gpufleet.{module}")
        for vendor in ("runpod", "lambda_cloud", "fluidstack", "aws", "vast"):
            importlib.import_module(f"gpufleet.providers.{vendor}.provider")
        importlib.import_module("httpcore")
        attempt.SEARCH_SECONDS, rented.BOOT_POLL_SECONDS = 0.5, 0.02
        account_queue.CONFIRM_SECONDS, account_queue.LONGEST_PAUSE_SECONDS = 3, 0.02
        account_queue.LONGEST_RATE_PAUSE_SECONDS = 0.02
        importlib.import_module("gpufleet.providers.aws.api").BACKOFF_SECONDS = 0.01
        importlib.import_module("gpufleet.providers.vast.provider").PAUSE_SECONDS = 0.02
        # In the background, or under nohup, these would be ignored.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        command = pipe.recv()
        while True:
            if (pid := os.fork()) == 0:
                self._become(*command)
            pipe.send(pid)
            # Not reaped until the next command, so that a late signal can reach nobody else.
            ended = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
            pipe.send(ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status)
            command = pipe.recv()
            os.waitpid(pid, 0)

    def _become(self, home, arguments, boot_seconds):
        code = 128 + signal.SIGINT
        try:
            os.environ["HOME"], rented.BOOT_SECONDS = home, boot_seconds
            with self.output.open("w") as output:
                os.dup2(output.fileno(), 1)
                os.dup2(output.fileno(), 2)
                code = gpufleet(arguments)
        finally:
            os._exit(code)
