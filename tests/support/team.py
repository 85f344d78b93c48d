"""Several users of one account, and the store between them."""

import sqlite3
from contextlib import closing, contextmanager

from gpufleet.cli.watch import watcher_of
from gpufleet.fleet.opening import Options, open_fleet
from tests.support.command import write_config
from tests.support.renting import soon


class FolderStore:
    def __init__(self, folder):
        self.folder = folder
        folder.mkdir()

    def location_for(self, member):
        return str(self.folder)

    def run(self, statement):
        with closing(sqlite3.connect(self.folder / "store.db", isolation_level=None)) as connection:
            return connection.execute(statement).fetchall()

    @contextmanager
    def away(self):
        moved = self.folder.rename(self.folder.with_name("unmounted"))
        yield
        moved.rename(self.folder)


class PostgresStore:
    def __init__(self, server):
        self._server, self._database = server, server.new_database()

    def location_for(self, member):
        return self._server.url_for(member, self._database)

    def run(self, statement):
        return self._server.run("SET search_path = gpufleet", statement, database=self._database)

    @contextmanager
    def away(self):
        self._server.run(f"ALTER DATABASE {self._database} ALLOW_CONNECTIONS false")
        yield
        self._server.run(f"ALTER DATABASE {self._database} ALLOW_CONNECTIONS true")


class Member:
    """Calling it runs a command. Its other methods run on the test's clock."""

    def __init__(self, name, home, cloud, run, clock, monkeypatch):
        self.name, self.home, self.provider = name, home, f"{name}-cloud"
        self._run, self._clock, self._monkeypatch = run, clock, monkeypatch
        home.mkdir(exist_ok=True)
        self.providers = {self.provider: cloud.settings_of(name)}

    def configure(self, store, team=(), **sections):
        place = {"store": store.location_for(self.name)} if store else {}
        write_config(self.home, self.providers, team={"user": self.name, **place, **dict(team)}, **sections)
        return self

    def sit_down(self):
        self._monkeypatch.setenv("HOME", str(self.home))

    def __call__(self, *arguments, **options):
        self.sit_down()
        return self._run(*arguments, **options)

    def fleet(self, clock=None):
        self.sit_down()
        return open_fleet(Options(), clock or self._clock)

    def look(self):
        with self.fleet() as fleet:
            return fleet.collect(120, load=True)

    def reap(self, *, as_watcher=False, **options):
        with self.fleet() as fleet:
            if as_watcher:
                watcher_of(fleet)
                fleet.collect(120)
            return fleet.reaper.reap(soon(), **options)

    def row(self, name, view="nodes"):
        listed = self("--view", view, "--format", "json", expect=None).json[view]
        (row,) = (it for it in listed if it["name"] == name)
        return row

    def events(self, *arguments):
        return [
            it for it in self("events", "--format", "json", *arguments).json["events"] if it["kind"] != "gap"
        ]
