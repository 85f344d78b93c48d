"""The shipped examples, and other people's task files, through the real command."""

from collections import Counter

import pytest

from gpufleet.fleet.opening import Options, open_fleet
from tests.support.requirements import REPOSITORY, third_party

pytestmark = pytest.mark.slow


def test_the_example_config_loads():
    with open_fleet(Options(config=REPOSITORY / "examples/config.yaml")) as fleet:
        assert (list(fleet.provider_names), fleet.policy.max_gpus) == (
            ["prod", "runpod", "lambda", "lab"],
            16,
        )


@pytest.mark.parametrize("name", ["hello", "serve", "allreduce"])
def test_an_example_task_gives_a_plan(run, name, monkeypatch):
    monkeypatch.chdir(REPOSITORY)
    monkeypatch.setenv("VLLM_API_KEY", "key-for-serving")
    ran = run("--demo", "launch", f"examples/{name}.yaml", "--dry-run", "--format", "json")
    assert all(ran.json[key] for key in ("candidates", "request"))
    assert isinstance(ran.json["warnings"], list)
    assert "key-for-serving" not in ran.out


def test_every_skypilot_example_gives_a_plan_or_a_clear_refusal(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    codes = Counter()
    for path in sorted(third_party("data/skypilot-tasks").glob("*.y*ml")):
        ran = run("--demo", "launch", path, "--dry-run", expect=None)
        expected = {0: "Would send to", 1: "gpufleet: ", 2: f"{path.name}:"}[ran.code]
        assert expected in ran.out + ran.err, (path.name, ran.err)
        codes[ran.code] += 1
    print(f"{codes[0]} plans, {codes[1]} with nowhere to run, {codes[2]} refused")
    assert codes[0] > 0
