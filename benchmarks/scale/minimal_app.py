"""The least that a full-screen Textual app can do for a key: one widget, repainted in one colour."""

from textual.app import App
from textual.widgets import Static


class Minimal(App):
    presses = 0

    def compose(self):
        yield Static("ready", markup=False)

    def on_key(self):
        self.presses += 1
        width, height = self.size
        rows = (f"{self.presses} {row} ".ljust(width, "x") for row in range(height))
        self.query_one(Static).update("\n".join(rows))


Minimal().run()
