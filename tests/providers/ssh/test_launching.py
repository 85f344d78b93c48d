import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpufleet.errors import NoCapacity, ProviderError, Rejected
from gpufleet.model import RegistryLogin
from gpufleet.providers.ssh.launch import adjacent_cards
from gpufleet.sdk.ssh import job_spec
from gpufleet.sdk.ssh.probe import Card
from gpufleet.secret import Secret
from tests.lab.image import IMAGE
from tests.support.ssh_user import soon
from tests.support.waiting import wait_for

SLEEP = ("sleep", "1000")
SYNTAX = "a'b\"c $(touch /run/ran) `touch /run/ran` ;touch /run/ran; \\ !x *\n} é"


def holders(node):
    return [card.jobs for card in node.cards]


def test_a_container_is_launched_listed_tailed_and_torn_down_behind_a_jump_host(hosts, ssh_user):
    host = hosts.start(behind=hosts.start("bastion", 0), image=True)
    user = ssh_user("gpu-01")
    job = user.launch(gpus=2, image=IMAGE, run="env | grep LAB_GPU | sort; sleep 1000", labels={"team": "a"})
    assert (job.kind, job.status, job.gpus, job.labels) == ("container", "running", 2, {"team": "a"})
    assert holders(user.node()) == [(job.id,), (job.id,), (), ()]
    user.await_log(job, "LAB_GPU_1")
    assert user.log(job) == "LAB_GPU_0=yes\nLAB_GPU_1=yes\n"
    [container] = json.loads(host.run("podman ps --format json"))
    assert container["Labels"]["gpufleet.launch-id"] == job.launch_id
    assert container["Labels"]["gpufleet.gpus"] == "0,1"

    host.run(f"podman run -d --network none --name bystander {IMAGE}")
    user.end(job)
    assert host.run("podman ps -a --format '{{.Names}}'") == "bystander\n"
    assert user.node().counts.free == 4
    assert user.end(job) == []


def test_two_logins_share_the_lock_and_see_but_cannot_end_each_others_jobs(hosts, ssh_user):
    hosts.start(gpus=2)
    users = [ssh_user("team-a@gpu-01"), ssh_user("team-b@gpu-01", share_logs=True)]
    run = "echo $CUDA_VISIBLE_DEVICES; sleep 1000"
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda user, name: user.launch(name, run=run), users, "ab"))
    mine, theirs = users[0].job("a"), users[0].job("b")
    for job in (mine, theirs):
        users[0].await_log(job, "GPU-")
    assert users[0].log(mine) != users[0].log(theirs)
    assert (mine.actions, theirs.actions) == ({"logs", "shell", "terminate"}, {"logs"})
    with pytest.raises(Rejected, match="belongs to the login team-b"):
        users[0].end(theirs)
    users[0].end(mine)
    assert users[1].job("b").status == "running"


def test_the_name_of_a_running_job_is_refused_on_every_host_until_that_job_is_gone(hosts, ssh_user):
    hosts.start("gpu-01", 1)
    hosts.start("gpu-02", 1)
    user, other_terminal = ssh_user("gpu-[01-02]"), ssh_user("gpu-[01-02]")
    running = user.launch(command=SLEEP)
    for launcher in (user, other_terminal):
        with pytest.raises(Rejected, match="A job named train is already running on lab"):
            launcher.launch(command=SLEEP)
    assert [job.key for job in user.inventory().jobs] == [running.key]
    other_terminal.end(running)
    assert user.launch(command=SLEEP).status == "running"


def test_a_name_taken_since_the_listing_is_refused_but_another_logins_is_not(hosts, ssh_user):
    hosts.start()
    first, second, teammate = (ssh_user(f"{login}@gpu-01") for login in ("team-a", "team-a", "team-b"))
    second.inventory()
    first.launch(command=SLEEP)
    with pytest.raises(Rejected, match="already running"):
        second.launch(command=SLEEP)
    teammate.provider.submit(teammate.plan(command=SLEEP), soon())
    assert [job.name for job in teammate.inventory().jobs] == ["train", "train"]


def test_busy_faulty_and_unreadable_cards_are_never_picked(hosts, ssh_user):
    driver = hosts.start(gpus=7).driver
    driver.add_process(0, 1)
    driver.set(1, {"memory.used": "600 MiB"})
    driver.set(2, {"remapped_rows.failure": "Yes"})
    driver.set(3, {"memory.used": "[N/A]"})
    driver.set(4, {"mig.mode.current": "Enabled"})
    driver.set(5, {"compute_mode": "Prohibited"})
    user = ssh_user("gpu-01")
    with pytest.raises(NoCapacity, match="has 1 of 7 free"):
        user.launch(gpus=2, command=SLEEP)
    job = user.launch(run="echo $CUDA_VISIBLE_DEVICES $MASTER_PORT")
    assert user.log(job, follow=True) == f"{driver.cards[6]['uuid']} 29506\n"


@pytest.mark.parametrize(
    ("free", "wanted", "picked"),
    [
        ([0, 2, 3, 5], 2, [2, 3]),
        ([0, 1, 2, 3, 7], 1, [7]),
        ([0, 3, 5, 9], 2, [3, 5]),
        ([0, 1, 2, 5, 6], 2, [5, 6]),
    ],
)
def test_neighbouring_cards_are_preferred_and_long_runs_are_spared(free, wanted, picked):
    assert [card.index for card in adjacent_cards([Card(index=index) for index in free], wanted)] == picked


def test_the_next_host_is_tried_when_the_first_filled_up_since_it_was_listed(hosts, ssh_user):
    first, _ = hosts.start("gpu-01", 1), hosts.start("gpu-02", 2)
    user = ssh_user("gpu-[01-02]")
    user.inventory()
    first.driver.add_process(0, 1)
    assert user.launch(command=SLEEP).replicas[0].hostname == "gpu-02"


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"gpu_model": "A100"}, "no such cards"),
        ({"gpu_memory_gib": 140}, "no such cards"),
        ({"cpus": 10**6}, "CPUs"),
        ({"memory_gib": 10**6}, "memory"),
    ],
)
def test_a_host_that_is_too_small_says_how(hosts, ssh_user, fields, reason):
    hosts.start()
    with pytest.raises(NoCapacity, match=reason):
        ssh_user("gpu-01").launch(command=SLEEP, **fields)


@pytest.mark.parametrize("image", [None, IMAGE])
def test_shell_syntax_stays_text_and_secrets_reach_no_argv_or_file_of_ours(hosts, ssh_user, image):
    host = hosts.start(image=bool(image))
    user, token = ssh_user("gpu-01"), f"s3cr3t-{os.urandom(4).hex()}"
    show = 'printf "%s|" "$1" "$WORD"; printf %s "$TOKEN" | wc -c; echo end; sleep 1000'
    job = user.launch(
        "x'; touch /run/ran; '",
        image=image,
        command=("sh", "-c", show, "sh", SYNTAX),
        env={"WORD": SYNTAX},
        labels={"note": SYNTAX},
        secrets={"TOKEN": Secret(token + SYNTAX)},
    )
    user.await_log(job, "end")
    assert user.log(job) == f"{SYNTAX}|{SYNTAX}|{len((token + SYNTAX).encode())}\nend\n"
    assert job.labels == {"note": SYNTAX}
    assert "ran" not in host.run("ls /run").split()
    everywhere = subprocess.run(
        ["ps", "-e", "-ww", "-o", "args"], capture_output=True, errors="replace"
    ).stdout
    assert token not in everywhere
    files = [
        path for root in (host.shared, host.home(), user.provider.folders.state) for path in root.rglob("*")
    ]
    assert not [path for path in files if path.is_file() and token.encode() in path.read_bytes()]


@pytest.mark.parametrize("image", [None, IMAGE])
def test_a_workdir_arrives_with_progress(hosts, ssh_user, tmp_path, image):
    host = hosts.start(image=bool(image))
    workdir = tmp_path / "code"
    workdir.mkdir()
    (workdir / "weights").write_bytes(os.urandom(3_000_000))
    user = ssh_user("gpu-01")
    job = user.launch(image=image, workdir=workdir, run="wc -c <weights")
    assert user.log(job, follow=True) == "3000000\n"
    fractions = [fraction for step, fraction in user.progress if step == "Uploading files"]
    assert (len(fractions) > 5, fractions[-1]) == (True, 1)
    assert not list(host.shared.rglob("bundle*"))


def test_a_job_whose_files_never_come_gives_its_cards_back(hosts, ssh_user, tmp_path, monkeypatch):
    monkeypatch.setattr(job_spec, "UPLOAD_SILENCE_SECONDS", 1)
    hosts.start()
    user = ssh_user("gpu-01")
    user.provider.submit(user.plan(workdir=tmp_path, run="true"), soon())
    assert user.finished().reason == "its files did not arrive"
    assert user.node().counts.free == 4


def test_a_job_does_not_start_on_a_card_that_was_taken_during_its_upload(hosts, ssh_user, tmp_path):
    host = hosts.start()
    user = ssh_user("gpu-01")
    plan = user.plan(workdir=tmp_path, run="true")
    launched = user.provider.submit(plan, soon())
    assert (user.job().status, user.node().counts.used) == ("starting", 1)
    host.driver.add_process(0, 1)
    (tmp_path / "bundle").touch()
    with pytest.raises(ProviderError, match="another process took"):
        user.provider.hand_over(plan, launched, tmp_path / "bundle", lambda *_: None, soon())


def test_the_command_replaces_the_entrypoint_and_no_command_keeps_it(hosts, ssh_user):
    host = hosts.start(image=True)
    change = '--change \'ENTRYPOINT ["echo", "wrapper"]\' --change \'CMD ["serve"]\''
    host.run(
        f"podman create --network none --name a {IMAGE} && podman commit -q {change} a lab.invalid/server"
    )
    user = ssh_user("gpu-01")
    mine = user.launch("mine", image="lab.invalid/server", command=("echo", "mine"))
    assert user.log(mine, follow=True) == "mine\n"
    assert user.log(user.launch("its", image="lab.invalid/server"), follow=True) == "wrapper serve\n"


def test_an_image_that_cannot_be_pulled_fails_the_launch_and_frees_the_cards(hosts, ssh_user):
    hosts.start(image=True)
    user = ssh_user("gpu-01")
    with pytest.raises(ProviderError, match=r"cannot pull its image.*blocked"):
        user.launch(image="lab.invalid/absent:1", command=SLEEP)
    assert (user.job().status, user.node().counts.free) == ("failed", 4)


def test_a_host_with_no_working_runtime_refuses_an_image(hosts, ssh_user):
    hosts.start().install("docker", "exit 1")
    user = ssh_user("gpu-01", runtime="docker")
    with pytest.raises(Rejected, match="docker group"):
        user.launch(image=IMAGE)
    assert user.inventory().jobs == []


def test_docker_gets_quoted_devices_and_a_login_that_is_gone_after_the_pull(hosts, ssh_user):
    host = hosts.start()
    # No Docker engine runs in the lab, so this only records what it is asked.
    host.install(
        "docker",
        """printf '%s\\n' "$@" >>~/argv
        case $1 in
          image) exit 1 ;;
          login) cat >"$DOCKER_CONFIG/config.json" ;;
          pull) cp "$DOCKER_CONFIG/config.json" ~/pulled-with ;;
          create) echo "$TOKEN" >~/token ;;
        esac""",
    )
    user = ssh_user("gpu-01")
    login = RegistryLogin(server="lab.invalid", username="team", password=Secret("pass-word-1"))
    user.launch(
        gpus=2, image=IMAGE, command=("a", "b"), registry=login, secrets={"TOKEN": Secret("tok-en-1")}
    )
    argv = (host.home() / "argv").read_text()
    assert '--gpus\n"device=0,1"\n' in argv
    assert f"--env=TOKEN\n--entrypoint=a\n{IMAGE}\nb\n" in argv
    assert "pass-word-1" not in argv
    assert "tok-en-1" not in argv
    assert host.run("cat ~/token ~/pulled-with; ls /dev/shm") == "tok-en-1\npass-word-1"


def test_a_job_without_gpus_is_shown_none(hosts, ssh_user):
    hosts.start()
    user = ssh_user("gpu-01")
    job = user.launch(gpus=0, run='echo "[${CUDA_VISIBLE_DEVICES-unset}]"')
    assert user.log(job, follow=True) == "[]\n"


def test_a_plan_accounts_for_what_it_cannot_honour(ssh_user):
    user = ssh_user("gpu-01")
    plan = user.plan(gpus=0.5, run="true", spot=True, secrets={"K": Secret("hunter-22")})
    assert plan.warnings == (
        "The job gets whole cards: 1 for 0.5",
        "use_spot is ignored on your own machines",
    )
    assert "hunter-22" not in repr(plan.request)
    for fields in (
        {},
        {"run": "true", "nodes": 2},
        {"command": ("a\0",)},
        {"image": IMAGE, "secrets": {"DOCKER_HOST": Secret("x")}},
    ):
        with pytest.raises(Rejected):
            user.plan(**fields)


def test_a_repeated_launch_id_starts_nothing_more(hosts, ssh_user):
    hosts.start()
    user = ssh_user("gpu-01")
    plan = user.plan(command=SLEEP)
    assert user.provider.submit(plan, soon()) == user.provider.submit(plan, soon())
    wait_for(lambda: user.job().status == "running")
    assert user.node().counts.used == 1
