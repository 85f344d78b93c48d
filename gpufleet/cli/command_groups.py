"""The commands in `--help`, grouped by what the user has come to do."""

from collections.abc import Mapping

_GROUPS = {
    "look": "ls status describe logs",
    "run a job": "launch wait exec ssh cp forward ssh-config",
    "stop paying": "down stop start lease reap",
    "be on call": "cordon uncordon drain suspend resume hold release delete-replica snooze",
    "look back": "events usage history",
    "set up": "init doctor watch join forget completion",
}


def commands_by_task(summaries: Mapping[str, str]) -> str:
    groups = {
        f"to {task}": [name for name in names.split() if name in summaries] for task, names in _GROUPS.items()
    }
    placed = {name for names in groups.values() for name in names}
    groups["from plugins"] = [name for name in summaries if name not in placed]
    return "\n\n".join(
        "\n".join(
            [f"commands {title}:", *(f"  {name:<15} {summaries[name].replace('%%', '%')}" for name in names)]
        )
        for title, names in groups.items()
        if names
    )
