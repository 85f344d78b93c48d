"""Whose credentials are used, and what is never asked."""

import json
import subprocess
import sys

import pytest

from gpufleet.errors import ProviderError
from gpufleet.sdk.http import client
from tests.fakes.server import FakeServer, Reply
from tests.support.command import write_config
from tests.support.renting import only_node, soon


@pytest.fixture
def aws_config(home):
    (home / ".aws").mkdir()
    return home / ".aws/config"


@pytest.fixture
def metadata(monkeypatch):
    """A stand-in on loopback for the instance metadata address, which botocore is now free to ask."""
    with FakeServer() as fake:
        monkeypatch.delenv("AWS_EC2_METADATA_DISABLED")
        monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", fake.base_url)
        yield fake


def test_the_metadata_address_is_asked_only_with_instance_role(
    aws, folders, metadata, aws_config, monkeypatch
):
    monkeypatch.delenv("AWS_SHARED_CREDENTIALS_FILE")
    with pytest.raises(ProviderError, match=r"no AWS credentials.*instance_role: true"):
        aws.provider(folders, profile=None).inventory(soon())
    assert not metadata.calls
    with pytest.raises(ProviderError):
        aws.provider(folders, profile=None, instance_role=True).inventory(soon())
    assert metadata.calls


def test_an_automatic_defaults_mode_does_not_ask_it_either(aws, provider, metadata, monkeypatch):
    monkeypatch.setenv("AWS_DEFAULTS_MODE", "auto")
    provider.inventory(soon())
    assert not metadata.calls


def test_credentials_alone_use_nothing_and_init_proposes_each_profile(
    run, aws_config, undiscovered, monkeypatch
):
    aws_config.write_text("\ufeff[default]\r\nregion = eu-west-1\r\n[profile ml]\r\n[sso-session corp]\r\n")
    monkeypatch.setattr("socket.socket", None)
    written = run("init", "--dry-run").out
    assert "#   aws:\n#     type: aws\n" in written
    assert "eu-west-1" not in written
    assert "#   aws-ml:\n#     type: aws\n#     profile: ml\n" in written
    assert "corp" not in written
    assert "aws" not in [it["type"] for it in run("--format", "json", expect=None).json["providers"]]


def test_a_role_is_assumed_at_the_configured_endpoint(aws, folders, aws_config):
    aws_config.write_text(
        f"[profile ml]\nrole_arn = arn:aws:iam::{aws.account}:role/ml\nsource_profile = lab\n"
    )
    aws.add_machine("theirs")
    assert only_node(aws.provider(folders, profile="ml")).name == "theirs"
    assert len(aws.calls_of("assume_role")) == 1


def test_a_credential_process_is_run(aws, folders, aws_config, tmp_path):
    secret = aws.key_file.read_text().split()[-1]
    keys = {"Version": 1, "AccessKeyId": aws.api_key, "SecretAccessKey": secret}
    (tmp_path / "keys").write_text(json.dumps(keys))
    aws_config.write_text(f"[profile vault]\ncredential_process = cat {tmp_path}/keys\n")
    aws.add_machine("theirs")
    assert only_node(aws.provider(folders, profile="vault")).name == "theirs"


def test_an_sso_login_is_used_until_it_expires(aws, folders, aws_config, home, monkeypatch):
    monkeypatch.setattr("botocore.credentials.SSOProvider._SSO_TOKEN_CACHE_DIR", str(home / ".aws/sso/cache"))
    monkeypatch.setattr("botocore.tokens.SSOTokenProvider._SSO_TOKEN_CACHE_DIR", str(home / ".aws/sso/cache"))
    aws_config.write_text(
        f"[profile ml]\nsso_session = corp\nsso_account_id = {aws.account}\nsso_role_name = ML\n"
        "[sso-session corp]\nsso_start_url = https://corp.invalid/start\nsso_region = us-east-1\n"
    )
    provider = aws.provider(folders, profile="ml")
    with pytest.raises(ProviderError, match="Run `aws sso login --profile ml`"):
        provider.inventory(soon())
    (home / ".aws/sso/cache").mkdir(parents=True)
    token = {"accessToken": "sso-token", "expiresAt": "2099-01-01T00:00:00Z"}
    (home / ".aws/sso/cache/ee0bfd2552fbd840c02cc48b6e823320543c450f.json").write_text(json.dumps(token))
    keys = {"accessKeyId": aws.api_key, "secretAccessKey": aws.key_file.read_text().split()[-1]}
    aws.fail(
        None, Reply(200, {"roleCredentials": keys | {"sessionToken": "session", "expiration": 4 * 10**12}})
    )
    aws.add_machine("theirs")
    assert only_node(provider).name == "theirs"
    assert aws.calls[0].headers["x-amz-sso_bearer_token"] == "sso-token"


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("", r"profile \(ml\) could not be found"),
        (
            "[profile ml]\nrole_arn = arn:aws:iam::1:role/ml\nsource_profile = lab\nmfa_serial = arn:mfa",
            "MFA code",
        ),
        ("[profile ml]\ncredential_process = sh -c 'echo locked >&2; exit 1'", "cannot be used.*locked"),
        (
            "[profile ml]\naws_access_key_id = AKIAOLD\naws_secret_access_key = 0ld5ecret9Zq",
            "does not accept",
        ),
        ("no section", "Unable to parse"),
    ],
)
def test_bad_credentials_are_named_and_never_prompted_for(aws, folders, aws_config, config, message):
    aws_config.write_text(config)
    with pytest.raises(ProviderError, match=message):
        aws.provider(folders, profile="ml").inventory(soon())


def test_renewed_keys_are_picked_up_and_the_account_stays_the_same(aws, provider, folders):
    provider.inventory(soon())
    before = provider.account()
    aws.rotate_key()
    with pytest.raises(ProviderError, match="does not accept"):
        provider.inventory(soon())
    provider.inventory(soon())
    assert provider.account() == aws.provider(folders).account() == before
    aws.switch_account()
    (other := aws.provider(folders)).inventory(soon())
    assert other.account() != before


def test_requests_go_through_the_sdks_transport(aws, provider, monkeypatch):
    """So they have its deadlines, proxies and debug log."""
    sent, fetch = [], client.Client.fetch
    monkeypatch.setattr(client.Client, "fetch", lambda *given: sent.append(given) or fetch(*given))
    provider.inventory(soon())
    assert len(sent) == len(aws.calls) > 0


def without_botocore(*arguments):
    program = "import sys; sys.modules['botocore'] = None; from gpufleet.cli import main; sys.exit(main())"
    return subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True, text=True)


@pytest.mark.slow
def test_without_the_extra_the_error_names_the_install_command(home, runpod):
    write_config(home, {"aws": {"type": "aws", "endpoint_url": runpod.base_url}, "runpod": runpod.settings})
    runpod.add_machine("listed")
    for arguments in (["--once", "--view", "nodes"], ["doctor"]):
        done = without_botocore(*arguments)
        assert "pip install 'gpufleet[aws]'" in " ".join((done.stdout + done.stderr).split())
        assert "Traceback" not in done.stderr
    assert "listed" in without_botocore("--once", "--view", "nodes").stdout


@pytest.mark.parametrize("arguments", [["--help"], ["--demo", "--once"], ["init", "--dry-run"]])
def test_botocore_is_not_imported_unless_aws_is_used(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "gpufleet", *arguments]
    imported = subprocess.run(command, capture_output=True, text=True).stderr
    assert ("gpufleet.cli" in imported, "botocore" in imported) == (True, False)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"regions": ["us-east-1a"]}, "no region"),
        ({"subnet": "subnet-1"}, "Name it first in `regions`"),
        ({"regions": ["us-east-1"], "security_group": "default"}, "not an id"),
        ({"endpoint_url": "https://user:password@host"}, "not an address"),
        ({"ssh_from": ["10.0.0.1/8"]}, "IPv4 networks"),
        ({"regions": ["us-east-1"], "security_group": "sg-1", "ssh_from": ["10.0.0.0/8"]}, "Keep one"),
        ({"disk_gb": 0}, "disk_gb"),
    ],
)
def test_a_bad_setting_is_named(home, run, settings, message):
    write_config(home, {"aws": {"type": "aws", "endpoint_url": "http://127.0.0.1:9", **settings}})
    assert message in run("--once", expect=2).err
