"""What may be handed to ssh as a destination."""

import re

_HOST_NAME = re.compile(r"[\w.:][\w.:%@+=-]*")


def is_host_name(name: str) -> bool:
    """False for what ssh would take for an option, or a ProxyCommand's shell for syntax."""
    return _HOST_NAME.fullmatch(name) is not None
