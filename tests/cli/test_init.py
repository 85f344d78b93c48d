import json
import re

import pytest

from gpufleet.config import default_config_path, load_config
from gpufleet.plugins import Plugins, Selection, choose_providers

ARN = "arn:aws:eks:us-east-1:1:cluster/train"


@pytest.fixture
def equipped(home, monkeypatch, undiscovered):
    """A home with contexts, a key and SSH hosts. `init` connects to none of them."""
    names = [ARN, "other/train", "no", "a: b #c"]
    (home / ".kube").mkdir()
    contexts = [{"name": name, "context": {"cluster": "c"}} for name in names]
    (home / ".kube/config").write_text(json.dumps({"current-context": ARN, "contexts": contexts}))
    (home / ".ssh").mkdir()
    (home / ".ssh/config").write_text("Host gpu-01 gpu-02\n  User me\nHost *\n  Compression yes\n")
    monkeypatch.setenv("RUNPOD_API_KEY", "key-of-runpod")
    monkeypatch.setattr("socket.socket", None)
    return names


def configured():
    return {one.name: one.settings for one in choose_providers(Plugins(), load_config(None), Selection())}


def uncomment():
    path = default_config_path()
    head, version, rest = path.read_text().partition("version: 1")
    path.write_text(head + version + re.sub(r"(?m)^# ", "", rest))


def test_it_writes_what_is_in_use_and_comments_out_the_rest(run, equipped):
    path = default_config_path()
    assert str(path) in run("init").err
    assert (path.stat().st_mode & 0o777, "key-of-runpod" in path.read_text()) == (0o600, False)
    assert list(configured()) == ["train", "runpod"]
    assert configured()["train"].context == ARN
    uncomment()
    everything = configured()
    assert everything.pop("lab").hosts == ("gpu-01", "gpu-02")
    assert {getattr(settings, "context", None) for settings in everything.values()} == {*equipped, None}
    assert load_config(None).budget.per_day == 2500


def test_it_takes_the_contexts_that_are_named(run, equipped):
    run("init", "--context", "no", "--provider", "no")
    assert {name: settings.context for name, settings in configured().items()} == {"no": "no"}


def test_with_nothing_found_the_config_leaves_discovery_on(run, undiscovered):
    run("init")
    assert load_config(None).providers is None
    assert "RUNPOD_API_KEY" in default_config_path().read_text()


def test_it_never_overwrites(run, home, undiscovered):
    mine, link = home / "mine.yaml", home / "link.yaml"
    mine.write_text("{ broken")
    link.symlink_to(home / "elsewhere")
    for path in (mine, link):
        assert "already exists" in run("init", "--config", path, expect=1).err
    assert "version: 1" in run("init", "--config", mine, "--dry-run").out
    assert (mine.read_text(), link.exists()) == ("{ broken", False)


def test_it_writes_where_the_config_is_read(run, home, monkeypatch, undiscovered):
    monkeypatch.setenv("GPUFLEET_CONFIG", "~/team/fleet.yaml")
    run("init", "--dry-run")
    run("init", "--demo", expect=2)
    assert list(home.iterdir()) == []
    run("init")
    assert load_config(None).path == home / "team/fleet.yaml"


def test_a_plugins_secrets_and_failures_stay_out_of_it(run, site):
    site.install("broken", "plugin = Plugin(provider='x:y', settings=Settings, propose=lambda search: 1 / 0)")
    site.install(
        "racks",
        """
        from pathlib import Path
        class Racks(Settings, frozen=True, kw_only=True):
            file: Path
            token: Secret | None = None
        found = {"racks": Racks(file=Path("/etc/racks"), token=Secret("token-of-racks"))}
        plugin = Plugin(provider="x:y", settings=Racks, discover=lambda search: found)
        """,
    )
    run("init")
    assert (str(configured()["racks"].file), configured()["racks"].token) == ("/etc/racks", None)
