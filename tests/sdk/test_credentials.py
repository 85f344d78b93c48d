import itertools
import subprocess
import sys
from pathlib import Path

import pytest

from gpufleet.errors import ProviderError, UsageError
from gpufleet.providers import fluidstack, lambda_cloud, runpod
from gpufleet.sdk.credentials import CloudSettings
from gpufleet.sdk.plugin import Search


def write(home, vendor, content):
    path = home / vendor.KEYS.file.removeprefix("~/")
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def key_of(vendor, **settings):
    return vendor.KEYS.find(CloudSettings(**settings)).secret.reveal()


@pytest.mark.parametrize(
    ("vendor", "content"),
    [
        (runpod, "apikey = 'the-key'\napiurl = 'unused'"),
        (runpod, 'apiKey = "the-key"\n[default]\napi_key = "older"'),
        (runpod, "apikey = ''\n[other]\napi_key = 'no'\n[default]\napi_key = 'the-key'"),
        (lambda_cloud, "# mine\r\napi_key = the-key\r\n"),
        (lambda_cloud, 'api_key="the-key"'),
        (fluidstack, "\ufeffthe-key\n"),
        (fluidstack, "the-key\r\n".encode("utf-16")),
    ],
)
def test_a_key_is_found_where_the_vendors_tools_keep_it(home, vendor, content):
    assert not vendor.plugin.discover(Search())
    write(home, vendor, content)
    assert key_of(vendor) == "the-key"
    assert len(vendor.plugin.discover(Search())) == 1


@pytest.mark.parametrize(
    ("vendor", "variable"),
    [(runpod, "RUNPOD_API_KEY"), (lambda_cloud, "LAMBDA_API_KEY"), (fluidstack, "FLUIDSTACK_API_KEY")],
)
def test_the_variable_goes_before_the_file(home, monkeypatch, vendor, variable):
    write(home, vendor, "from-the-file")
    monkeypatch.setenv(variable, " from-the-variable\n")
    assert key_of(vendor) == "from-the-variable"


VENDORS = [runpod, lambda_cloud, fluidstack]


@pytest.mark.parametrize("vendor", VENDORS)
@pytest.mark.parametrize(
    "content",
    [
        "NAME=the-key",
        "export NAME=the-key",
        'export NAME="the-key";',
        "  NAME = 'the-key'  # Ada's",
        "'the-key'",
        '# Ada\'s key\n\n"the-key" # until May',
        "the-key # NAME=older",
        "#!/bin/sh\nset -a\nHF_TOKEN=hf_other\nAPI_KEY=other\nNOTE=it's\nNAME=the-key\nOLD_NAME=older",
        "export A=1 NAME=the-key B='x y'",
        "NAME=older\n# NAME=oldest\nNAME=the-key",
        "api_key = 'the-key' # mine",
        "API_KEY=the-key",
        "NAME: the-key",
        "NAME=the-key; export NAME",
        'declare -x NAME="the-key"',
        "set NAME=the-key",
        '$env:NAME = "the-key"',
    ],
)
def test_a_key_file_is_read_in_every_usual_form_and_encoding(home, vendor, content):
    content = content.replace("NAME", vendor.KEYS.variables[0]) + "\n"
    for line_end, encoding in itertools.product(("\n", "\r\n"), ("utf-8", "utf-8-sig", "utf-16")):
        path = write(home, vendor, content.replace("\n", line_end).encode(encoding))
        assert key_of(vendor) == key_of(vendor, api_key_file=path) == "the-key"


@pytest.mark.parametrize("vendor", VENDORS)
@pytest.mark.parametrize("key", ["c2VzYW1l=", "c2VzYW1l==", "a/b+c=", "secret_x.y#z", "id:secret"])
def test_a_keys_own_punctuation_is_kept(home, vendor, key):
    for content in (key, f"{vendor.KEYS.variables[0]}={key}"):
        assert key_of(vendor, api_key_file=write(home, vendor, content)) == key


@pytest.mark.parametrize("vendor", VENDORS)
@pytest.mark.parametrize(
    "content",
    [
        "",
        "# sesame",
        "NAME=",
        "HF_TOKEN=sesame",
        "API_KEY=sesame\nHF_TOKEN=sesame",
        "NAME='sesame",
        "NAME=$(pass show sesame)",
        'NAME="${sesame}"',
        "NAME=sesame open",
        "sesame\nsesame-too",
    ],
)
def test_a_file_without_the_vendors_key_gives_no_other_secret_and_is_not_quoted(home, vendor, content):
    path = write(home, vendor, content.replace("NAME", vendor.KEYS.variables[0]))
    with pytest.raises(ProviderError, match=f"{path.name}.*(_API_KEY=KEY|Copy it again)") as caught:
        key_of(vendor, api_key_file=path)
    assert "sesame" not in str(caught.value)


def test_another_profile_of_runpods_file_is_never_used(home):
    write(home, runpod, "[other]\napi_key = 'of-another-account'")
    assert not runpod.plugin.discover(Search())


@pytest.mark.slow
def test_credentials_written_by_the_runpod_sdk_are_read():
    write_them = "import runpod; runpod.set_credentials('rpa_written_by_the_sdk')"
    subprocess.run([sys.executable, "-c", write_them], check=True)
    assert key_of(runpod) == "rpa_written_by_the_sdk"


def test_a_named_place_never_falls_back_to_another_account(home, monkeypatch):
    monkeypatch.setenv("RUNPOD_API_KEY", "of-another-account")
    with pytest.raises(ProviderError, match=r"\$TEAM_KEY"):
        key_of(runpod, api_key_env="TEAM_KEY")
    with pytest.raises(ProviderError, match="nowhere"):
        key_of(runpod, api_key_file=home / "nowhere")


@pytest.mark.parametrize(
    "content", ["apikey = 'sesame-open", "apikey = 'sesame open'", "apikey = 'sésame-open'"]
)
def test_a_damaged_key_is_discovered_and_explained_without_being_quoted(home, content):
    write(home, runpod, content)
    assert runpod.plugin.discover(Search())
    with pytest.raises(ProviderError, match=r"config\.toml") as caught:
        key_of(runpod)
    assert "same" not in str(caught.value)


@pytest.mark.parametrize(
    "settings",
    [
        {"base_url": "api.example.com/v2"},
        {"base_url": "https://user:password@example.com"},
        {"base_url": "https://example.com:port"},
        {"base_url": "https://[::1"},
        {"api_key_env": "rpa-the-key-itself"},
        {"api_key_env": "KEY", "api_key_file": "key"},
        {"requests_per_second": 0},
        {"requests_per_second": float("nan")},
        {"volume_gb": 5},
        {"volume_path": "workspace"},
        {"ssh_user": "-oProxyCommand"},
    ],
)
def test_a_bad_setting_is_named(settings):
    with pytest.raises(UsageError, match=next(iter(settings))):
        runpod.RunPodSettings(**settings)


@pytest.mark.parametrize("key", ["rpa_" + "A1B2" * 11, "A1B2" * 10, f"secret_work_{'1f' * 16}.{'aB3' * 10}"])
@pytest.mark.parametrize(("setting", "kind"), [("api_key_env", str), ("api_key_file", Path)])
def test_a_key_written_where_its_place_belongs_is_refused_without_being_quoted(key, setting, kind):
    with pytest.raises(UsageError, match=f"{setting}.*not the key itself") as caught:
        key_of(runpod, **{setting: kind(key)})
    assert key not in str(caught.value)


def test_a_place_whose_name_looks_like_a_key_is_used_if_it_exists(home, monkeypatch):
    name = "A1B2" * 10
    monkeypatch.setenv(name, "the-key")
    (home / name).write_text("the-key")
    assert key_of(runpod, api_key_env=name) == key_of(runpod, api_key_file=home / name) == "the-key"


def test_discovery_imports_nothing_heavy():
    packages = ", ".join(vendor.__name__ for vendor in (runpod, lambda_cloud, fluidstack))
    script = (
        f"import sys, {packages}; print(*{{'httpcore', 'yaml', 'runpod', 'textual'}} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == ""
