import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.slurm import Listed, soon

RUNNING = {"State": "RUNNING", "Reason": "None", "NodeList": "n1", "StartTime": "1798217690"}


def loads(provider):
    readings = provider.readings(list(Listed(provider).nodes.values()), soon())
    return {(it.node.rpartition("/")[2], it.index): it.load for it in readings}


@pytest.mark.parametrize("devices", ["all seen", "confined"])
def test_load_is_read_in_your_own_jobs_and_sparingly(devices, slurm, open_slurm):
    slurm.submit("--gres=gpu:2 -w h100-1", user="ben", until="RUNNING")
    job = slurm.submit("--gres=gpu:2 -w h100-1", until="RUNNING")
    for index in range(8):
        slurm.driver.set(index, {"utilization.gpu": f"{10 * index} %"})
    if devices == "confined":  # It then shows only the job's cards, from 0.
        slurm.install("nvidia-smi", "echo 0, 20, 100, 81559, 40, 70.5; echo 1, 30, 100, 81559, 40, [N/A]")
    slurm.install("srun", '[ "$1" = --help ] || echo "$1" >>steps; exec /usr/bin/srun "$@"')
    expected = {("h100-1", 2): 20, ("h100-1", 3): 30}
    provider = open_slurm()
    assert loads(provider) == expected
    assert loads(provider) == {}
    assert loads(open_slurm()) == expected
    assert (slurm.home("ana") / "steps").read_text() == f"--jobid={job}\n"


def test_it_can_be_turned_off(slurm, open_slurm):
    slurm.submit("--gres=gpu:1", until="RUNNING")
    assert loads(open_slurm(probe_load=False)) == {}


def test_where_the_accounts_measure_gpus_no_step_is_needed(recorded_slurm, open_slurm):
    node = {"Gres": "gpu:l4:4", "GresUsed": "gpu:l4:2(IDX:1-2)"}
    recorded_slurm.show([node], [RUNNING | {"tres-per-node": "gres/gpu:2"}])
    recorded_slurm.write(
        config="AccountingStorageTRES = cpu,gres/gpu,gres/gpumem,gres/gpuutil",
        sstat="1.extern|cpu=00:00:00\n1.batch|gres/gpumem=0,gres/gpuutil=0\n1.0|gres/gpumem=8G,gres/gpuutil=150",
    )
    assert loads(open_slurm(None)) == {("n1", 1): 75, ("n1", 2): 75}
    assert not [it for it in recorded_slurm.calls if it.startswith("srun --jobid")]


def test_prometheus_gives_the_load_of_every_card_whose_job_is_certain(recorded_slurm, open_slurm, prometheus):
    busy = {"Gres": "gpu:l4:2", "GresUsed": "gpu:l4:2(IDX:0-1)"}
    one = RUNNING | {"UserName": "ben", "tres-per-node": "gpu:1", "NodeList": "n2"}
    recorded_slurm.show([busy, busy], [one | {"NodeList": "n1", "tres-per-node": "gpu:2"}, one, one])
    url = prometheus(
        ({"instance": f"{node}.cluster.example:9400", "gpu": str(index)}, 40 + index)
        for node in ("n1", "n2")
        for index in (0, 1)
    )
    assert loads(open_slurm(None, prometheus_url=url)) == {("n1", 0): 40, ("n1", 1): 41}


@pytest.fixture
def prometheus():
    servers = []

    def start(series):
        result = [
            {"metric": {"__name__": "DCGM_FI_DEV_GPU_UTIL", **labels}, "value": [0, str(it)]}
            for labels, it in series
        ]
        body = json.dumps({"data": {"result": result}}).encode()

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                self.send_response(200)
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body)

        servers.append(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=servers[-1].serve_forever).start()
        return f"http://127.0.0.1:{servers[-1].server_port}"

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()
