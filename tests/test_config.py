import pytest

from gpufleet.config import Budget, Config, Idle, default_config_path, load_config
from gpufleet.errors import UsageError
from gpufleet.tasks.policy import load_policy
from tests.support.requirements import REPOSITORY


@pytest.fixture
def load(tmp_path):
    def load(text):
        (tmp_path / "config.yaml").write_text(text)
        return load_config(tmp_path / "config.yaml")

    return load


def test_with_no_file_the_config_is_empty():
    assert load_config(None) == Config()
    assert Config().idle == Idle(load_percent=5, after_seconds=3600)


def test_the_flag_wins_over_the_variable_and_that_over_the_default(tmp_path, home, monkeypatch):
    assert default_config_path() == home / ".config/gpufleet/config.yaml"
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    (tmp_path / "gpufleet").mkdir()
    (tmp_path / "gpufleet/config.yaml").write_text("theme: default")
    (home / "variable.yaml").write_text("theme: variable")
    (home / "flag.yaml").write_text("theme: flag")
    assert load_config(None).theme == "default"
    monkeypatch.setenv("GPUFLEET_CONFIG", "~/variable.yaml")
    assert load_config(None).theme == "variable"
    assert load_config(home / "flag.yaml").theme == "flag"


def test_a_named_file_must_exist(tmp_path, monkeypatch):
    with pytest.raises(UsageError, match=r"flag\.yaml does not exist"):
        load_config(tmp_path / "flag.yaml")
    monkeypatch.setenv("GPUFLEET_CONFIG", str(tmp_path / "variable.yaml"))
    with pytest.raises(UsageError, match=r"variable\.yaml does not exist"):
        load_config(None)


def test_a_default_file_named_yml_is_not_passed_over():
    default_config_path().parent.mkdir(parents=True)
    default_config_path().with_suffix(".yml").write_text("policy: {max_gpus: 1}")
    with pytest.raises(UsageError, match=r"Rename it to config\.yaml"):
        load_config(None)


def test_absent_providers_differ_from_none_at_all(load):
    assert load("").providers is None
    assert load("providers: {}").providers == {}


def test_a_provider_keeps_its_settings_for_its_plugin(load, tmp_path):
    entry = load("providers:\n  prod:\n    type: Kubernetes\n    context: a").providers["prod"]
    assert (entry.type, entry.settings.data()) == ("kubernetes", {"context": "a"})
    assert entry.where == f"{tmp_path}/config.yaml:2"


def test_the_other_sections_are_read(load, tmp_path):
    config = load(
        "price_files: [aws.csv]\nidle: {load_percent: 2, after: 30m}\n"
        "budget: {per_day: $900}\nkeys: {logs: 9}"
    )
    assert config.price_files == (tmp_path / "aws.csv",)
    assert config.idle == Idle(load_percent=2, after_seconds=1800)
    assert config.budget == Budget(per_day=900)
    assert config.keys == {"logs": "9"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("theme: a\nprovider: {}", ":2: unknown key `provider`. Did you mean `providers`?"),
        (
            "regions: {}\nversion: 2",
            ":2: this config file is version 2, and this gpufleet reads version 1",
        ),
        ("providers:\n  prod: {context: a}", ":2: the provider `prod` needs a `type`"),
        ("providers:\n  prod:\n    tpye: ssh", ":3: unknown key `tpye`. Did you mean `type`?"),
        ("providers:\n  a/b: {type: ssh}", ":2: 'a/b' cannot name a provider"),
        ("providers: [runpod]", ":1: `providers` must be a mapping"),
        ("idle: {load_percent: 101}", "`load_percent` must be <= 100"),
        ("budget: {per_hour: -1}", "`per_hour` must be > 0"),
        ("- a", "the file must be a mapping"),
    ],
)
def test_a_mistake_gets_file_line_and_fix(load, text, message):
    with pytest.raises(UsageError, match=r"config\.yaml:") as caught:
        load(text)
    assert message in str(caught.value)


def test_the_sample_config_loads():
    config = load_config(REPOSITORY / "examples/config.yaml")
    assert list(config.providers) == ["prod", "runpod", "lambda", "lab"]
    assert load_policy(config).max_price == 40
