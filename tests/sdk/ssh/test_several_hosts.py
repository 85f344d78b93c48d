from contextlib import closing

from gpufleet.sdk import Deadline, LogOptions, Node, Task, job_environment
from gpufleet.sdk.ssh import jobs
from gpufleet.sdk.ssh.connection import Connections, Route
from gpufleet.sdk.ssh.probe import host_rows, probe

LAUNCH_ID = "0123456789ab"
PEERS = ["192.0.2.1", "192.0.2.2"]


def test_one_task_runs_on_two_hosts_each_with_its_rank_and_both_addresses(hosts):
    task = Task(name="train", nodes=2, gpus=4, run="echo $NODE_RANK $MASTER_ADDR $SKYPILOT_NODE_IPS")
    assert jobs.check_task(task, multi_node=True) == []
    deadline = Deadline(120)
    with closing(Connections()) as connections:
        for rank, name in enumerate(["gpu-01", "gpu-02"]):
            hosts.start(name)
            connection = connections.to(Route(name))
            env = job_environment(
                task, launch_id=LAUNCH_ID, provider="p", region=None, rank=rank, peers=PEERS
            )
            spec = jobs.JobSpec(task=task, launch_id=LAUNCH_ID, environment=env, runtimes=())
            jobs.start_job(connection, spec, lambda info: None, deadline)
            jobs.upload_and_wait(connection, spec, None, print, deadline)
            _, [job] = host_rows(probe(connection, deadline), Node(provider="p", key=name, name=name))
            log = b"".join(jobs.read_log(connection, job, LogOptions(follow=True), deadline))
            assert log.decode() == f"{rank} 192.0.2.1 192.0.2.1 192.0.2.2\n"
