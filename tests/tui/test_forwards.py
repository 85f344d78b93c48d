import asyncio
import re
import socket

import pytest

from gpufleet.fleet.opening import Options, open_fleet
from tests.support.dashboard import dashboard


def answer_of(port):
    try:
        with socket.create_connection(("127.0.0.1", port), timeout=60) as connection:
            connection.sendall(b"GET /\r\n\r\n")
            return connection.makefile().read()
    except ConnectionError:
        return None


async def forward(user, name):
    await user.press("/", *name, "enter")
    await user.until(lambda: name in user.selected)
    await user.press("f")
    await user.sees(f"Forward a port of {name}")
    await user.press(*"http", "enter")
    await user.sees("'http' is not a port")
    await user.press("ctrl+u", *"0:6006", "enter")
    await user.sees(f"to {name}:6006")
    return int(re.search(r"Forwarding localhost:(\d+)", user.text)[1])


@pytest.mark.slow
async def test_a_forward_is_listed_and_lasts_until_it_is_closed():
    async with dashboard(open_fleet(Options(demo=True, providers=["podbay"])), view="nodes") as user:
        port = await forward(user, "lora-tuner")
        for _ in range(2):
            assert "Port 6006 of lora-tuner" in await asyncio.to_thread(answer_of, port)
        await user.press("f", *"off 1", "enter")
        await user.sees("Nothing is forwarded from port 1")
        await user.press("backspace", "enter")
        await user.no_longer_sees("Forwarding")
        await user.until(lambda: answer_of(port) is None)


@pytest.mark.slow
async def test_a_forward_closes_with_its_machine():
    async with dashboard(open_fleet(Options(demo=True, providers=["podbay"])), view="nodes") as user:
        port = await forward(user, "lora-tuner")
        await user.press("x")
        await user.sees("Tear down lora-tuner")
        await user.press("y")
        await user.sees(f"so port {port} is closed")
        await user.no_longer_sees("Forwarding")
