"""One line of text with a caret, and the keys that edit it."""

from textual import events


def key_of(event: events.Key) -> str:
    """The character that was typed, or else the key's name."""
    return event.character if event.character and event.is_printable and "+" not in event.key else event.key


class EditedLine:
    def __init__(self, text: str = "") -> None:
        self.before, self.after = text, ""  # on either side of the caret

    @property
    def text(self) -> str:
        return self.before + self.after

    def insert(self, text: str) -> None:
        self.before += text

    def edit(self, key: str) -> bool:
        """Takes what `key_of` gives, and says whether it is a key for editing."""
        if len(key) == 1:
            self.insert(key)
            return True
        before, after = self.before, self.after
        edits = {
            "backspace": (before[:-1], after),
            "delete": (before, after[1:]),
            "left": (before[:-1], before[-1:] + after),
            "right": (before + after[:1], after[1:]),
            "home": ("", before + after),
            "ctrl+a": ("", before + after),
            "end": (before + after, ""),
            "ctrl+e": (before + after, ""),
            "ctrl+u": ("", after),
            "ctrl+k": (before, ""),
            "ctrl+w": (before[: before.rstrip().rfind(" ") + 1], after),
        }
        self.before, self.after = edits.get(key, (before, after))
        return key in edits
