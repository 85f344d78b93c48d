"""The user's own AWS credentials, as botocore finds them. It is imported only once they are needed."""

import os
from pathlib import Path
from typing import Any

from gpufleet.providers.aws import AwsSettings
from gpufleet.sdk import FleetError, ProviderError, Secret
from gpufleet.sdk.text import explain

USUAL_REGION = "us-east-1"
INSTALL = "Run `pip install 'gpufleet[aws]'` in gpufleet's environment, or `pipx inject gpufleet botocore`."


def open_session(settings: AwsSettings) -> Any:
    """A botocore session whose credentials have been found. It may block, and make requests."""
    try:
        import botocore.session
    except ImportError:
        raise ProviderError("AWS needs botocore, which is not installed", INSTALL) from None

    class Session(botocore.session.Session):  # type: ignore[misc]
        def create_client(self, *arguments: Any, **options: Any) -> Any:
            """Also those with which botocore itself assumes a role."""
            options["endpoint_url"] = options.get("endpoint_url") or settings.endpoint_url
            return super().create_client(*arguments, **options)

    try:
        session = Session(profile=settings.profile)
        session.set_config_variable("defaults_mode", "legacy")  # "auto" asks the metadata address.
        own = (*settings.regions, os.environ.get("AWS_REGION"), session.get_config_variable("region"))
        session.set_config_variable("region", next(filter(None, own), USUAL_REGION))
        session.get_component("response_parser_factory").set_parser_defaults(timestamp_parser=str)
        chain = session.get_component("credential_provider")
        if not settings.instance_role:
            chain.remove("iam-role")
        roles = chain.get_provider("assume-role")
        roles.cache, roles._prompter = _CliCache(), _refuse_to_prompt
        found = session.get_credentials()
    except Exception as error:
        raise _failure(error, settings) from None
    if found is None:
        fix = "Run `aws configure`, or set `profile`. For an EC2 instance's role, set `instance_role: true`."
        raise ProviderError(f"There are no AWS credentials{_of(settings)}", fix)
    return session


def renew(session: Any, settings: AwsSettings) -> None:
    """Credentials that are about to expire are fetched again here, and not in the middle of a request."""
    try:
        keys = session.get_credentials().get_frozen_credentials()
    except Exception as error:
        raise _failure(error, settings) from None
    for value in filter(None, (keys.secret_key, keys.token)):
        Secret(value)


class _CliCache(dict[str, Any]):
    """Reads the roles that the AWS CLI has assumed, perhaps with an MFA code. It writes no file."""

    def __contains__(self, key: object) -> bool:
        from botocore.utils import JSONFileCache

        on_disk = JSONFileCache(str(Path("~/.aws/cli/cache").expanduser()))
        if key in on_disk:
            self[str(key)] = on_disk[key]
        return super().__contains__(key)


def _refuse_to_prompt(question: str) -> str:
    fix = "Enter one with `aws sts get-caller-identity --profile NAME`, and gpufleet uses that session."
    raise ProviderError("The AWS role needs an MFA code", fix)


def _failure(error: Exception, settings: AwsSettings) -> ProviderError:
    if isinstance(error, FleetError):
        return ProviderError(error.cause, error.fix)
    kind, flag = type(error).__name__, f" --profile {settings.profile}" if settings.profile else ""
    if "SSO" in kind or "Token" in kind:
        return ProviderError(
            f"The AWS SSO login{_of(settings)} is missing or has expired", f"Run `aws sso login{flag}`."
        )
    if kind == "ProfileNotFound":
        return ProviderError(str(error), "Correct `profile`: `aws configure list-profiles` names them.")
    cause = f"The AWS credentials{_of(settings)} cannot be used: {explain(error)}"
    return ProviderError(cause, f"Check them with `aws sts get-caller-identity{flag}`.")


def _of(settings: AwsSettings) -> str:
    return f" of the profile {settings.profile}" if settings.profile else ""
