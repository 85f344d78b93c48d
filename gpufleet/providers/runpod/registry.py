"""Logins to private registries. RunPod stores them in the account, so each launch's own is removed again."""

from gpufleet.providers.runpod.api import list_all
from gpufleet.sdk import Deadline, FleetError, RegistryLogin
from gpufleet.sdk.http import Api, segment

_PREFIX = "gpufleet-"
_WHERE = "under Settings in RunPod's console"


def stored_name(launch_id: str) -> str:
    return _PREFIX + launch_id


def add_login(api: Api, login: RegistryLogin, launch_id: str, deadline: Deadline) -> str:
    """Store it and return its id."""
    body = {"name": stored_name(launch_id), "username": login.username, "password": login.password}
    if key := api.change("POST", "/registries", deadline, body)["id"].text:
        return key
    raise api.unreadable("no id for the registry login")


def remove_login(api: Api, launch_id: str, deadline: Deadline) -> list[str]:
    """Remove a launch's login, or return a note on how to."""
    try:
        for key, name in own_logins(api, deadline).items():
            if name == stored_name(launch_id):
                api.change("DELETE", f"/registries/{segment(key)}", deadline)
    except FleetError:
        return [how_to_remove(stored_name(launch_id))]
    return []


def how_to_remove(name: str) -> str:
    return f"The registry login {name} may be left in the account: delete it {_WHERE}."


def own_logins(api: Api, deadline: Deadline) -> dict[str, str]:
    """Names by id of the logins that gpufleet stored."""
    names = {
        login["id"].text: login["name"].text for login in list_all(api, "/registries", "registries", deadline)
    }
    return {key: name for key, name in names.items() if key and name and name.startswith(_PREFIX)}
