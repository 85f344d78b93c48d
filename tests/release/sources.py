"""The sources behind the plugin in `site/`."""

import json

from tests.support.command import write_config

TYPES = {"cloud": "acme-cloud", "cluster": "acme-cluster", "hosts": "acme-hosts"}


class Source:
    def __init__(self, path):
        self.path = path
        self.write(rows={}, faults=[])

    @property
    def rows(self):
        return json.loads(self.path.read_text())["rows"]

    def write(self, **parts):
        before = json.loads(self.path.read_text()) if self.path.exists() else {}
        draft = self.path.with_suffix(".new")
        draft.write_text(json.dumps(before | parts))
        draft.replace(self.path)

    def put(self, name, **fields):
        """Add a row, or change one."""
        key = f"key-{name}"
        self.write(rows=self.rows | {key: self.rows.get(key, {"name": name}) | fields})

    def fail(self, *faults):
        self.write(faults=faults)


class Acme:
    def __init__(self, home):
        self.home = home
        self.cloud, self.cluster, self.hosts = (Source(home / f"{name}.json") for name in TYPES)

    def configure(self, *names, others=None, **sections):
        providers = {name: {"type": TYPES[name], "source": f"~/{name}.json"} for name in names}
        write_config(self.home, providers | (others or {}), **sections)

    def configure_all(self):
        """A small fleet with a row in every list of every output."""
        self.cloud.put("busy", status="ready", job="running", launch_id="0123456789ab")
        self.cloud.put("parked", status="stopped")
        self.cluster.put("train", gpus=6, on=["n0", "n1"])
        self.cluster.put("waiting", gpus=8, on=[])
        self.configure("cloud", "cluster", others={"rack": {"type": "acme-rack"}})
