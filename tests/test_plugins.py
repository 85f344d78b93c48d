"""Which providers a run uses, and what a broken plugin or config costs."""

import json
import subprocess
import sys

import pytest

from gpufleet.errors import UsageError
from gpufleet.fleet.opening import Options, open_fleet
from tests.support.command import write_config
from tests.support.plugins import inventory
from tests.support.rows import node


@pytest.fixture
def contexts(home, monkeypatch, undiscovered):
    """Choosing providers connects to nothing."""
    listed = [{"name": name, "context": {"cluster": "c"}} for name in ("east", "west", "runpod")]
    (home / ".kube").mkdir()
    (home / ".kube/config").write_text(json.dumps({"current-context": "east", "contexts": listed}))
    monkeypatch.setenv("RUNPOD_API_KEY", "not-a-real-key")
    monkeypatch.setattr("socket.socket", None)


def chosen(**options):
    with open_fleet(Options(**options)) as fleet:
        return list(fleet.provider_names)


def test_without_a_config_the_current_context_and_keys_are_found(contexts):
    assert chosen() == ["east", "runpod"]
    assert chosen(contexts=["west", "east", "west"]) == ["west", "east", "runpod"]
    assert chosen(all_contexts=True) == ["east", "runpod-kubernetes", "west", "runpod"]
    assert chosen(all_contexts=True, providers=["runpod", "west"]) == ["west", "runpod"]


def test_with_a_config_contexts_take_the_place_of_its_clusters(contexts, home):
    write_config(home, {"prod": {"type": "kubernetes", "context": "west"}, "cloud": {"type": "lambda"}})
    assert chosen() == ["prod", "cloud"]
    assert chosen(contexts=["east"]) == ["east", "cloud"]
    assert chosen(contexts=["west"]) == ["prod", "cloud"]
    assert chosen(all_contexts=True) == ["east", "runpod", "prod", "cloud"]


@pytest.mark.parametrize("options", [{"contexts": ["north"]}, {"providers": ["eats"]}])
def test_an_unknown_name_is_refused_with_the_known_ones(contexts, options):
    with pytest.raises(UsageError, match="east"):
        chosen(**options)


@pytest.mark.parametrize(
    ("entry", "complaint"),
    [
        ("type: kubernetes\n    namspace: ml", ":4: unknown key `namspace`. Did you mean `namespace`?"),
        ("type: kuberntes", ":2: unknown provider type 'kuberntes'. Did you mean 'kubernetes'?"),
        ("type: ssh", ":2: `prod` needs the key `hosts`"),
        ("type: runpod\npolicy: {max_prise: 1}", ":4: unknown key `max_prise`. Did you mean `max_price`?"),
    ],
)
def test_a_typo_gives_file_line_and_the_nearest_key(run, tmp_path, entry, complaint):
    (path := tmp_path / "config.yaml").write_text(f"providers:\n  prod:\n    {entry}\n")
    ran = run("--config", path, "--format", "json", expect=2)
    assert (ran.out, f"{path}{complaint}" in ran.err) == ("", True)


def test_an_empty_list_of_providers_is_not_discovery(run, contexts, home):
    write_config(home, {})
    assert "lists no providers" in run(expect=1).err


def listing(body):
    return f"class plugin(Provider):\n    def inventory(self, deadline): {body}"


def discovering(found):
    return f"plugin = Plugin(provider='nowhere:Nothing', settings=Settings, discover=lambda search: {found})"


@pytest.mark.parametrize(
    "source",
    [
        "import no_such_module",
        "raise SystemExit(0)",
        "def broken(:",
        "print('loading'); plugin = 1",
        discovering("1 / 0"),
        discovering("None"),
        discovering("{'bad': 'settings'}"),
        discovering("{'bad': Settings()}"),
        "class plugin(Provider): pass",
        listing("raise SystemExit(0)"),
        listing("return []"),
    ],
)
def test_a_broken_plugin_is_one_failed_provider(run, canned, site, source):
    canned(prod=inventory(node("a")))
    site.install("bad", source)
    document = run("--format", "json", expect=3).json
    assert {one["name"]: one["status"] for one in document["providers"]} == {"bad": "error", "prod": "ok"}
    assert document["totals"]["gpus"] == 8


@pytest.mark.slow
def test_a_plugin_that_hangs_at_start_up_is_one_failed_provider(run, canned, site):
    canned(prod=inventory(node("a")))
    hang = "__import__('threading').Event().wait()"
    site.install("importing", hang)
    site.install("discovering", discovering(hang))
    document = run("--format", "json", expect=3).json
    errors = {one["name"]: one["error"] for one in document["providers"]}
    assert "failed to load: Timed out" in errors["importing"]
    assert "failed to discover providers: Timed out" in errors["discovering"]
    assert (errors["prod"], document["totals"]["gpus"]) == (None, 8)


def test_a_plugin_that_cannot_read_its_settings_is_one_failed_provider(run, canned, site, home):
    canned(prod=inventory(node("a")))
    source = (
        "class Odd(Settings, frozen=True):\n    size: complex\nplugin = Plugin(provider='x:y', settings=Odd)"
    )
    site.install("Bad", source)
    write_config(home, {"prod": {"type": "canned"}, "mine": {"type": "Bad", "size": 1}})
    assert "mine (error): The plugin 'bad' failed to read its settings" in run(expect=3).err


def test_a_broken_plugin_neither_hides_its_namesake_nor_reaches_the_demo(run, canned, site):
    canned(prod=inventory(node("a")))
    site.install("prod", "import no_such_module")
    assert run("--format", "json", expect=3).json["totals"]["gpus"] == 8
    run("--demo", "--view", "nodes")


def test_discovery_imports_nothing_heavy(contexts):
    script = (
        "import sys, gpufleet.providers.api; from gpufleet.fleet.opening import *; "
        "print(len(open_fleet(Options()).provider_names), *sys.modules)"
    )
    count, *modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert count == "2"
    assert {"httpx", "httpcore", "kubernetes", "runpod", "textual"}.isdisjoint(modules)


def test_a_type_checked_plugin_is_still_held_to_unique_keys(site, run):
    source = """
        class Twins(Provider):
            def inventory(self, deadline):
                return Inventory(nodes=[Node(provider=self.name, key="n", name="n", cards=cards(free=8))] * 2)

        plugin = Plugin(
            provider=f"{__name__}:Twins",
            settings=Settings,
            discover=lambda search: {"twins": Settings()},
            type_checked=True,
        )
    """
    site.install("twins", source)
    assert run("--once", "--format", "json", expect=3).json["totals"]["gpus"] == 8
