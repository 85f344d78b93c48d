"""Slurm clusters, through their own commands, here or on a login node."""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from gpufleet.providers.slurm.actions import ACTIONS
from gpufleet.sdk import Plugin, Search, Settings, UsageError
from gpufleet.sdk.settings import check_prometheus_url, check_rates
from gpufleet.sdk.ssh import is_host_name

Runtime = Literal["pyxis", "apptainer", "singularity", "none"]

_PACKAGED = ("/usr/bin/squeue", "/bin/squeue")
USUAL_CONFIGS = ("/etc/slurm/slurm.conf", "/etc/slurm-llnl/slurm.conf", "/run/slurm/conf/slurm.conf")


class SlurmSettings(Settings, frozen=True, kw_only=True):
    host: str | None = None  # a login node; None: this machine
    ssh_config: Path | None = None  # None: ~/.ssh/config
    account: str | None = None  # None: the user's default
    qos: str | None = None
    rates: Mapping[str, float] = {}  # USD per GPU-hour, by model
    models: Mapping[str, str] = {}  # what the site's own GRES types and features mean
    job_folder: str = "~/gpufleet-jobs"  # on the cluster, where every node sees it
    runtime: Runtime | None = None  # None: the first that the login node has
    prometheus_url: str | None = None
    probe_load: bool = True  # by a step in the user's own jobs

    def __post_init__(self) -> None:
        check_rates(self.rates)
        check_prometheus_url(self.prometheus_url)
        if self.host is not None and not is_host_name(self.host):
            raise UsageError(f"host: {self.host!r} is not a host name", "Write what you give to ssh.")
        if not self.job_folder.startswith(("/", "~/")) or not self.job_folder.isprintable():
            fix = "Write it as /scratch/me/jobs or ~/jobs."
            raise UsageError(f"job_folder: {self.job_folder!r} is not a whole path on the cluster", fix)


def discover(search: Search[SlurmSettings]) -> Mapping[str, SlurmSettings]:
    """A distribution's package that nobody has set up is no cluster."""
    squeue = shutil.which("squeue")
    is_set_up = {"SLURM_CONF", "SLURM_CONF_SERVER"} & os.environ.keys() or any(
        map(os.path.exists, USUAL_CONFIGS)
    )
    return {"slurm": SlurmSettings()} if squeue and (is_set_up or squeue not in _PACKAGED) else {}


plugin = Plugin(
    provider="gpufleet.providers.slurm.provider:SlurmProvider",
    settings=SlurmSettings,
    discover=discover,
    looks_for="squeue on this machine's PATH",
    actions=ACTIONS,
    schedules=True,
    has_labels=True,
    type_checked=True,
)
