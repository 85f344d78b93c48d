"""Config files that were written for the first release. `history` checks them, and asks no provider."""

import hashlib
import shlex
from importlib import import_module
from importlib.metadata import entry_points

import pytest

from gpufleet.providers.api import Folders
from tests.release.facts import HERE
from tests.release.stored_files import placeholders, restore
from tests.support.command import COMMAND


def test_every_key_is_read(run, acme):
    providers = ("prod", "runpod", "lambda", "fluidstack", "lab")
    ran = run(
        "history", "--config", HERE / "written" / "config.yaml", *(f"--provider={it}" for it in providers)
    )
    assert "warning" not in ran.err


def test_what_init_wrote_is_read(run, home):
    restore("init", home, placeholders(home))
    run("history", *(f"--provider={it}" for it in ("prod", "runpod", "lambda", "fluidstack")))


@pytest.mark.parametrize("theme", ["auto", "dark", "light", "ansi"])
def test_the_dashboard_takes_each_theme_and_every_name_under_keys(acme, tmux, theme):
    names = (HERE / "expected" / "key_names.txt").read_text().split()
    keys = {name: chr(ord("α") + number) for number, name in enumerate(names)} | {"prices": "P"}
    acme.configure("cloud", theme=theme, keys=keys)
    acme.cloud.put("busy", status="ready")
    tmux.open(f"{shlex.join([*COMMAND, '--view', 'nodes'])}; read -r _")  # An error stays on screen.
    tmux.send([], "busy")
    tmux.send(["P"], "$/GPU-H")


@pytest.mark.parametrize(
    ("kind", "settings", "account"),
    [
        (
            "kubernetes",
            {"kubeconfig": HERE / "written" / "kubeconfig"},
            hashlib.sha256(b"https://cluster.invalid:6443").hexdigest()[:16],
        ),
        ("ssh", {"hosts": ("gpu-01.invalid",)}, "ssh:default"),
    ],
)
def test_an_account_keeps_the_name_that_stored_leases_know_it_by(tmp_path, kind, settings, account):
    plugin = entry_points(group="gpufleet.providers")[kind].load()
    module, _, name = plugin.provider.partition(":")
    build = getattr(import_module(module), name)
    provider = build("ours", plugin.settings(**settings), Folders(tmp_path, tmp_path))
    assert provider.account() == account
    provider.close()
