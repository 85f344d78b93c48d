"""Record one scene from the Slurm that is installed, into captures/RELEASE. It takes root."""

import tempfile
from pathlib import Path

from gpufleet.providers.slurm.records import JOB_COLUMNS, NODE_COLUMNS, format_of
from tests.lab.slurm import Slurm
from tests.support.slurm import MARK

COMMANDS = {
    "sinfo": f"sinfo -h -a -N -O '{format_of(NODE_COLUMNS, MARK)}'",
    "squeue": f"squeue -h -a -t all -O '{format_of(JOB_COLUMNS, MARK)}'",
    "partitions": "scontrol -a -o show partition",
    "jobs": r"scontrol -d -o show job | grep -oE '^JobId=[0-9]+| Nodes=\S+ CPU_IDs=\S* Mem=\S* GRES=\S*'",
    "now": "date +%s",
}


def main():
    lab = Slurm(Path(tempfile.mkdtemp(prefix="gpufleet-slurm-", dir="/tmp")))
    try:
        lab.start()
        lab.submit("-J crash --gres=gpu:1", "exit 3", until="FAILED")
        lab.submit("-J whole --exclusive --gres=gpu:1 -w a100-1", until="RUNNING")
        lab.submit("-J spread --gpus=3 -w h100-[1-2]", until="RUNNING")
        lab.submit("-J sweep --array=1-9%2 --gres=gpu:h100:1 -w h100-1", until="JobArrayTaskLimit")
        lab.submit("-J tasks --hold -n3 -c2 --gpus-per-task=1")
        lab.run("scontrol update NodeName=h100-2 State=DRAIN Reason=fans")
        folder = Path(__file__).with_name("captures") / "{}.{:02}".format(*lab.version)
        folder.mkdir(parents=True, exist_ok=True)
        for name, command in COMMANDS.items():
            said = lab.run(f"export SLURM_TIME_FORMAT=%s; {command}", "ana")
            (folder / f"{name}.txt").write_text(said.replace(str(lab.folder), "") + "\n")
    finally:
        lab.stop()


if __name__ == "__main__":
    main()
