import os

import pytest

from gpufleet import installation
from gpufleet.installation import remembered
from gpufleet.plugins import Plugins
from tests.support import plugins

ROWS = [["a", "b c"], ["", "é"]]


@pytest.fixture
def packages(tmp_path, monkeypatch):
    """The only folder on `sys.path`, as the cache sees it."""
    (folder := tmp_path / "packages").mkdir()
    monkeypatch.setattr(installation, "sys", type("Sys", (), {"path": [str(folder), "/nowhere"]}))
    monkeypatch.setattr(installation, "SETTLED_SECONDS", -1)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return folder


def ask(answer):
    return remembered("facts", lambda: answer, fields=2)


def change(folder):
    before = folder.stat().st_ctime
    while folder.stat().st_ctime == before:  # The file system's clock is coarse.
        (folder / "new").touch()
        (folder / "new").unlink()


def test_it_is_found_out_once_for_each_installation(packages):
    assert ask(ROWS) == ask([]) == ROWS
    modified = packages.stat().st_mtime_ns
    change(packages)
    os.utime(packages, ns=(modified, modified))  # as in an image with fixed times
    assert ask([]) == ask(ROWS) == []


def test_nothing_is_kept_while_an_installer_may_be_at_work(packages, monkeypatch):
    monkeypatch.setattr(installation, "SETTLED_SECONDS", 3600)
    ask([])
    assert ask(ROWS) == ROWS


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: b"",
        lambda text: b"\xff" + text,
        lambda text: text.rpartition(b"\n")[0],
        lambda text: text.replace(b"\t", b" "),
    ],
)
def test_a_damaged_cache_is_replaced(packages, tmp_path, damage):
    ask(ROWS)
    path = tmp_path / "cache/gpufleet/facts"
    path.write_bytes(damage(path.read_bytes()))
    assert ask([["new", "row"]]) == ask([]) == [["new", "row"]]


def test_a_cache_that_cannot_be_written_is_done_without(packages, tmp_path):
    (tmp_path / "cache").touch()
    assert ask(ROWS) == ROWS


def test_a_plugin_is_found_once_it_is_installed_and_loads_from_the_cache(packages, monkeypatch):
    site = plugins.Site(packages, monkeypatch)
    assert "canned" not in Plugins(cached=True).types
    site.register("canned", "tests.support.plugins : plugin [extra]")
    change(packages)
    assert Plugins(cached=True).get("canned") is plugins.plugin
    monkeypatch.delattr("importlib.metadata.entry_points")
    assert Plugins(cached=True).get("canned") is plugins.plugin
