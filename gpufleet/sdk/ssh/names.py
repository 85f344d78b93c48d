"""What may be handed to ssh as a host or a user."""

import re

_HOST_NAME = re.compile(r"[\w.:][\w.:%@+=-]*")
_USER_NAME = re.compile(r"\w[\w.-]*", re.ASCII)


def is_host_name(name: str) -> bool:
    """False for what ssh would take for an option, or a ProxyCommand's shell for syntax."""
    return _HOST_NAME.fullmatch(name) is not None


def is_user_name(name: str) -> bool:
    return _USER_NAME.fullmatch(name) is not None
