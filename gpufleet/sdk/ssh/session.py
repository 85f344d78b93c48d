"""The scripts in shell/, and the input and output of one that is running."""

import logging
import os
import secrets
import selectors
import shlex
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from gpufleet.deadline import Deadline
from gpufleet.errors import ProviderError
from gpufleet.sdk.ssh.failures import SSH_FAILED, connection_failure, script_failure

MAX_REPLY_BYTES = 32 * 2**20
_STDERR_KEPT_BYTES = 16_384
_CHUNK_BYTES = 65_536
_TICK_SECONDS = 0.2
_SCRIPTS = Path(__file__).with_name("shell")
NEVER_PROMPT = {"SSH_ASKPASS_REQUIRE": "force", "SSH_ASKPASS": str(_SCRIPTS / "askpass.sh")}

_log = logging.getLogger(__name__)


def script(name: str, /, **variables: object) -> str:
    """A script from shell/, after base.sh. Outside text gets into it only through these quoted variables."""
    return assignments(**variables) + _read("base") + _read(name)


def assignments(**variables: object) -> str:
    """Shell variables, quoted, to put before a script."""
    return "".join(f"{key}={shlex.quote(str(value))}\n" for key, value in variables.items())


def split_sections(output: str, mark: str) -> dict[str, str]:
    """A script's output, by the names that it gave to `section`."""
    parts = (part.partition("\n") for part in output.split(f"\n{mark} ")[1:])
    return {name: text for name, _, text in parts}


@cache
def _read(name: str) -> str:
    return (_SCRIPTS / f"{name}.sh").read_text(encoding="utf-8")


def as_block(text: str) -> str:
    """Wrap a script in braces: a shell reads the whole block first, so a truncated one does nothing."""
    return f"{{\n{text}\nexit\n}}\n"


class Session:
    """A running script. It splits its output with `section NAME`, whose random marker a host cannot forge."""

    def __init__(self, argv: Sequence[str], host: str, forget_key: str, deadline: Deadline) -> None:
        self.mark = f"gpufleet-{secrets.token_hex(8)}"
        self._host, self._forget_key, self._deadline = host, forget_key, deadline
        self._received = bytearray()
        self._ended = False
        self._connected = False
        self._began = time.monotonic()
        # Not a pipe: a jump host's ssh would hold that open for as long as the connection is reused.
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            self._process = subprocess.Popen(
                argv,
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._stderr,
                start_new_session=True,
                env=os.environ | NEVER_PROMPT,
            )
        except OSError:
            self._stderr.close()
            raise
        assert self._process.stdin
        assert self._process.stdout
        self._stdin, self._stdout = self._process.stdin, self._process.stdout
        os.set_blocking(self._stdin.fileno(), False)

    def begin(self, script: str) -> None:
        """Send the script, and skip whatever the login prints."""
        section = f"section() {{ printf '\\n{self.mark} %s\\n' \"$1\"; }}"
        self.send_script(f"exec 3<&0 </dev/null\n{section}\nsection begin\n{script}")
        self.read_until("begin")
        self._connected = True

    def send_script(self, script: str) -> None:
        self.send(as_block(script).encode(errors="surrogateescape"))

    def send(self, data: bytes) -> None:
        """Returns early if the script has ended. The next read raises its error."""
        unsent = memoryview(data)
        with suppress(BrokenPipeError):
            while unsent and not self._ended:
                if self._pump(writing=True):
                    with suppress(BlockingIOError):
                        unsent = unsent[os.write(self._stdin.fileno(), unsent) :]

    def read_until(self, section: str) -> str:
        """What the script prints before this section."""
        heading = f"\n{self.mark} {section}\n".encode()
        while (at := self._received.find(heading)) < 0:
            if self._ended:
                self._check_exit()
                raise connection_failure(self._host, self._stderr_tail(), self._forget_key)
            self._pump()
        text = self._received[:at].decode(errors="replace")
        del self._received[: at + len(heading)]
        return text

    def stream(self) -> Iterator[bytes]:
        """The rest of the output as it comes. Raises at its end if the script failed."""
        while self._received or not self._ended:
            if self._received:
                chunk, self._received = bytes(self._received), bytearray()
                yield chunk
            else:
                self._pump()
        self._check_exit()

    def finish(self) -> str:
        """End the script's input, and return the rest of its output."""
        self._stdin.close()
        while not self._ended:
            self._pump()
        self._check_exit()
        return self._received.decode(errors="replace")

    def kill(self) -> None:
        with suppress(OSError):
            # Once connected, the process group holds the jump host's ssh, which other sessions now share.
            # Before that, it may hold a proxy command that has outlived an ssh which gave up.
            if self._connected and (self._process.args != ["sh"] or self._process.poll() is not None):
                self._process.kill()
            else:
                os.killpg(self._process.pid, signal.SIGKILL)

    def close(self) -> None:
        self.kill()
        status, seconds = self._process.wait(), time.monotonic() - self._began
        # Never the script, which may carry a task's secrets.
        _log.debug("script on %s: exit status %d in %.3fs", self._host, status, seconds)
        for file in (self._stdin, self._stdout, self._stderr):
            file.close()

    def _pump(self, writing: bool = False) -> bool:
        """Read the output that has arrived. Returns whether stdin is writable."""
        self._deadline.check(self._host)
        with selectors.PollSelector() as selector:
            selector.register(self._stdout, selectors.EVENT_READ)
            if writing:
                selector.register(self._stdin, selectors.EVENT_WRITE)
            ready = [key.fileobj for key, _ in selector.select(self._deadline.remaining(_TICK_SECONDS))]
        if self._stdout in ready:
            chunk = os.read(self._stdout.fileno(), _CHUNK_BYTES)
            self._received += chunk
            self._ended = not chunk
        if len(self._received) > MAX_REPLY_BYTES:
            raise ProviderError(
                f"{self._host} sent more than {MAX_REPLY_BYTES // 2**20} MiB", "Check its login scripts."
            )
        return self._stdin in ready

    def _check_exit(self) -> None:
        while self._process.poll() is None:
            self._deadline.sleep(0.005, self._host)
        status = self._process.returncode
        if status == 0:
            return
        self._deadline.check(self._host)
        if status == SSH_FAILED or status < 0 or not self._connected:
            raise connection_failure(self._host, self._stderr_tail(), self._forget_key)
        raise script_failure(self._host, self._stderr_tail(), status)

    def _stderr_tail(self) -> str:
        size = os.fstat(self._stderr.fileno()).st_size
        start = max(0, size - _STDERR_KEPT_BYTES)
        return os.pread(self._stderr.fileno(), _STDERR_KEPT_BYTES, start).decode(errors="replace")
