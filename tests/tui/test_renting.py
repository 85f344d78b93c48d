"""Renting from each vendor's fake, by keys alone."""

from gpufleet.fleet.opening import Options, open_fleet
from tests.support.dashboard import dashboard


async def test_a_machine_is_launched_tailed_and_torn_down(vendor, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    async with dashboard(open_fleet(Options())) as user:
        await user.press("n")
        await user.press(*"hi", "tab", *"H100:8", "tab", *"seq 77 78")
        await user.sees("8x H100-SXM")
        await user.press("enter")
        await user.sees("Launch hi?")
        assert "/day" in user.text
        assert not vendor.created
        await user.press("y")
        await user.sees("Launched hi")
        await user.press("2")
        await user.until(lambda: "hi" in user.selected and "logs" in user.footer)
        await user.press("l")
        await user.until(lambda: any(line.strip("│ ") == "78" for line in user.lines))
        await user.press("escape", "x")
        await user.sees("Tear down hi?")
        await user.press("y")
        await user.sees("hi is gone.")
    assert (len(vendor.created), vendor.machines) == (1, {})
