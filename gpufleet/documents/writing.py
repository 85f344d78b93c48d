"""Plain data as YAML that reads back the same."""

import re
from typing import Any

from gpufleet.documents.located import unquoted_value


def dump_yaml(data: object) -> str:
    import yaml

    class Dumper(yaml.SafeDumper):
        def ignore_aliases(self, data: Any) -> bool:
            return True

    Dumper.add_representer(
        str, lambda dumper, text: dumper.represent_scalar("tag:yaml.org,2002:str", text, _style(text))
    )
    return yaml.dump(data, Dumper=Dumper, sort_keys=False, allow_unicode=True, width=1_000_000)


def _style(text: str) -> str | None:
    # Only double quotes can escape the characters that YAML takes for line breaks.
    if re.search("[\x85\u2028\u2029]", text) or unquoted_value(text) != text:
        return '"'
    if "\n" in text:
        return "|"
    # Unquoted, curly quotes and odd spaces are read as mistakes.
    return None if text.isascii() else '"'
