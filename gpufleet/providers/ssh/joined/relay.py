"""ssh's ProxyCommand: carries stdin and stdout to a Unix socket. It is run by path, to start quickly."""

import os
import socket
import sys
import threading
from contextlib import suppress

_CHUNK_BYTES = 65_536


def relay(path: str) -> None:
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.connect(path)
    except OSError as error:
        sys.exit(f"its connection to this machine is closed ({error.strerror})")

    def send() -> None:
        with suppress(OSError):
            while chunk := os.read(0, _CHUNK_BYTES):
                connection.sendall(chunk)
        os._exit(0)  # ssh has ended, and a tunnel that is cut off would never say so.

    threading.Thread(target=send, daemon=True).start()
    with suppress(OSError):
        while chunk := connection.recv(_CHUNK_BYTES):
            sys.stdout.buffer.write(chunk)
            sys.stdout.buffer.flush()


if __name__ == "__main__":
    relay(sys.argv[1])
