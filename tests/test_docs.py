"""What the README and docs/ show is run, loaded or installed. Commands run only against the demo."""

import re
import shlex
from typing import NamedTuple

import pytest
import yaml

from gpufleet.cli import records
from gpufleet.cli.arguments import parse_arguments
from gpufleet.fleet.opening import Options, open_fleet
from gpufleet.views import TABS
from tests.support.requirements import REPOSITORY

pytestmark = pytest.mark.slow

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").rglob("*.md"))]
CONFIG_KEYS = {"providers", "policy", "idle", "budget", "theme", "keys", "price_files", "team", "alerts"}
TASK_KEYS = {"resources", "run"}
ASKING = {"launch", "down", "stop", "start", "lease", "drain", "uncordon"}
# They need a real job, or last as long as it does.
NOT_IN_THE_DEMO = {"ssh", "exec", "cp", "forward", "wait", "watch", "join", "forget"}


class Block(NamedTuple):
    page: str
    language: str
    text: str


def name_of(page):
    return str(page.relative_to(REPOSITORY))


BLOCKS = [
    Block(name_of(page), *found)
    for page in PAGES
    for found in re.findall(r"(?ms)^```(\w*)\n(.*?)^```$", page.read_text())
]


def yaml_with(keys):
    documents = (
        (block, next(yaml.safe_load_all(block.text))) for block in BLOCKS if block.language == "yaml"
    )
    return [block for block, document in documents if keys & set(document)]


def commands_of(page):
    """The arguments of each gpufleet command in its shell and cron blocks."""
    shell = [block.text for block in BLOCKS if block.page == page and block.language in ("sh", "crontab", "")]
    lines = "".join(shell).replace("\\\n", " ").replace(" && ", "\n").splitlines()
    found = (re.search(r"(?:^|^\$ |/bin/|bastion )gpufleet(?= |$)([^|>;]*)", line) for line in lines)
    return [shlex.split(match[1], comments=True) for match in found if match]


@pytest.fixture
def project(tmp_path, monkeypatch, undiscovered):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_TOKEN", "token-for-the-docs")
    for block in yaml_with(TASK_KEYS):
        (tmp_path / f"{yaml.safe_load(block.text).get('name', 'task')}.yaml").write_text(block.text)
    return tmp_path


@pytest.mark.parametrize("block", yaml_with(CONFIG_KEYS), ids=lambda block: block.page)
def test_a_config_loads(block, tmp_path):
    (path := tmp_path / "config.yaml").write_text(block.text)
    with open_fleet(Options(config=path)) as fleet:
        assert set(yaml.safe_load(block.text).get("providers", ())) <= set(fleet.provider_names)


@pytest.mark.parametrize("block", yaml_with(TASK_KEYS), ids=lambda block: block.page)
def test_a_task_gives_a_plan(block, run, project):
    (project / "shown.yaml").write_text(block.text)
    assert run("--demo", "launch", "shown.yaml", "--dry-run", "--format", "json").json["request"]


@pytest.mark.parametrize("page", [name for name in map(name_of, PAGES) if commands_of(name)])
def test_a_pages_commands_run_in_order(page, run, project):
    for words in commands_of(page):
        arguments = parse_arguments(words)
        if arguments.command == "init":
            run(*words)
            continue
        # The demo's jobs take minutes, so they are not waited for.
        words = [word for word in words if word not in ("--follow", "--wait")]
        if arguments.command in ASKING:
            words.insert(words.index(arguments.command) + 1, "--yes")
        if arguments.command not in NOT_IN_THE_DEMO and "--machine" not in words:
            run("--demo", *words, expect=4 if arguments.check else 0)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_to_files_and_headings(page):
    for target, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", path.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", one).replace(" ", "-") for one in headings], anchor


def test_every_json_key_and_metric_is_documented(run):
    page = (REPOSITORY / "docs/scripting.md").read_text()
    for layout in (records.PROVIDERS, *filter(None, (tab.load().export for tab in TABS.values()))):
        rows = re.findall(rf"(?m)^\| `{layout.list_name}\[\]`[^|]*\|(.*)", page)
        assert any(set(layout.keys.split()) <= set(re.findall(r"`(\w+)", row)) for row in rows), layout.keys
    printed = run("--demo", "--view", "overview", "--group-by", "owner", "--format", "prometheus").out
    assert set(re.findall(r"# TYPE (\w+)", printed)) == set(re.findall(r"`(gpufleet_\w+)`", page))
