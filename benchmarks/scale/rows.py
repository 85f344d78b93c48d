"""The measurements. Each takes `sites`, which gives the cluster of a size, and yields figures."""

import itertools
import json
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from statistics import median

from benchmarks.scale.churn import Churn
from benchmarks.scale.figures import Figure, percentile_95
from benchmarks.scale.manifests import NAMESPACES, Pod
from benchmarks.scale.programs import Terminal, megabytes_to_run, seconds_to_run
from tests.lab.cluster import WORKER_NODE
from tests.lab.pods import container

SIZE = 1000
GROWTH = (100, SIZE, 5000)
ROUNDS = 5
SLOW_ROUNDS = 3  # for what takes a quarter of a minute
IDLE_SECONDS = 30
CHURN_SECONDS = 15
WATCH_SECONDS = 180
LOG_SECONDS, LOG_LINES_PER_SECOND = 60, 20_000
POD_ROW = r"(train|serve)-\d{5}-\d"
BACKSPACE = "\x7f"


@contextmanager
def _dashboard(site, view):
    """Once it has everything."""
    with Terminal([site.gpufleet, "--view", view], site.environment) as screen:
        screen.wait_for("● lab")
        screen.loaded_after = screen.age
        screen.leave_alone(1)
        yield screen


def _in_turns(site, *commands):
    """The median time of each. They take turns, so that a busy moment falls on all alike."""
    times = [[seconds_to_run(command, site.environment) for command in commands] for _ in range(ROUNDS)]
    return map(median, zip(*times, strict=True))


def once(sites):
    """`--once --view nodes`, whole process"""
    site = sites(SIZE)
    ours, download, kubectl = _in_turns(site, site.once(), site.download(), site.kubectl())
    yield Figure("gpufleet", ours, "s")
    yield Figure("kubectl get nodes,pods -A -o wide", kubectl, "s", better=None)
    yield Figure("bare download", download, "s", better=None)
    yield Figure("gpufleet / kubectl", ours / kubectl, at_most=0.30)
    yield Figure("gpufleet / download", ours / download, at_most=1.25)


def dashboard(sites):
    """First job rows on screen, and peak memory"""
    site = sites(SIZE)

    def visit(command, *tours):
        with Terminal(command, site.environment) as screen:
            screen.wait_for(POD_ROW)
            first_rows = screen.age
            screen.leave_alone(5)
            peaks = []
            for tour in tours:
                for key in tour:
                    _show_all(screen) if key == "a" else screen.press(key)
                peaks.append(screen.megabytes())
            return first_rows, *peaks

    programs = ([site.gpufleet, "--view", "jobs"], "1235674", "a1235674"), (site.k9s(), "")
    rounds = [[figure for program in programs for figure in visit(*program)] for _ in range(SLOW_ROUNDS)]
    our_time, lean_memory, our_memory, k9s_time, k9s_memory = map(median, zip(*rounds, strict=True))
    yield Figure("first rows: gpufleet", our_time, "s")
    yield Figure("first rows: k9s", k9s_time, "s", better=None)
    yield Figure("first rows: gpufleet / k9s", our_time / k9s_time, at_most=0.25)
    yield Figure("memory: gpufleet, after every view", lean_memory, "MB")
    yield Figure("memory: gpufleet, after every view with all rows", our_memory, "MB")
    yield Figure("memory: k9s, after its pods view", k9s_memory, "MB", better=None)
    yield Figure("memory: gpufleet / k9s", lean_memory / k9s_memory, at_most=1 / 15)
    yield Figure("memory: gpufleet with all rows / k9s", our_memory / k9s_memory, at_most=1 / 11)


def _show_all(screen):
    """On the Jobs view. Returns the seconds until the jobs without GPUs are there."""
    began = time.perf_counter()
    screen.type("a")
    screen.wait_for(r"10,0\d\d")
    seconds = time.perf_counter() - began
    screen.leave_alone(1)
    return seconds


def _repaint_seconds(site):
    """Of a minimal Textual app, timed as gpufleet's keys are."""
    with Terminal([sys.executable, Path(__file__).with_name("minimal_app.py")], site.environment) as screen:
        screen.wait_for("ready")
        screen.leave_alone(0.5)
        return percentile_95([screen.press("x").seconds for _ in range(40)])


def idle(sites):
    """Left alone"""
    # In the other views ages move on, which is a change.
    with _dashboard(sites(SIZE), "overview") as screen:
        before = screen.received
        yield Figure("processor", 100 * screen.leave_alone(IDLE_SECONDS), "%", at_most=2)
        yield Figure(
            f"sent to the terminal in {IDLE_SECONDS} s", screen.received - before, "bytes", at_most=0
        )


def _under_churn(site, view):
    """The percentage of a core, the delays of new jobs on their way to the screen, and the rate reached."""
    with _dashboard(site, view) as screen, Churn(site) as changes:
        share = screen.leave_alone(CHURN_SECONDS)
        delays = [_delay_of_new_job(site, screen, number) for number in range(2 * ROUNDS)]
    return 100 * share, delays, changes.changes_per_second


def _delay_of_new_job(site, screen, number):
    pod = Pod(f"a-new-{number}", NAMESPACES[0], None, 16)  # It fits nowhere, so both views show it first.
    began = time.perf_counter()
    site.api.create(pod.collection, pod.manifest())
    try:
        screen.wait_for(pod.name)
        return time.perf_counter() - began
    finally:
        site.api.delete(pod.path)
        screen.leave_alone(0.07 * (number + 1))  # so that they meet every phase of the refresh


def churn(sites):
    """With 50 pod changes a second"""
    for view in ("overview", "jobs"):
        share, delays, rate = _under_churn(sites(SIZE), view)
        yield Figure(f"{view}: changes reached", rate, "a s", better=None)
        yield Figure(f"{view}: processor", share, "%", at_most=25)
        yield Figure(f"{view}: slowest of {len(delays)} new jobs to show", max(delays), "s", at_most=1)


def keys(sites):
    """Keys, at the 95th percentile"""
    repaint = _repaint_seconds(sites(SIZE))
    yield Figure("a minimal Textual app's repaint", 1000 * repaint, "ms", better=None)
    with _dashboard(sites(SIZE), "overview") as screen:
        presses = {"view switch": [], "filter key": [], "sort": []}
        moves = []
        for rows in ("with GPUs", "all"):
            if rows == "all":
                screen.press("4")
                seconds_to_show_all = _show_all(screen)
                screen.press("1")
            presses["view switch"] += map(screen.press, "2345671" * 2)
            for view, word in (("2", "h100"), ("3", "node-001"), ("4", "train-001")):
                screen.press(view)
                screen.press("/")
                presses["filter key"] += map(screen.press, word + BACKSPACE * len(word))
                screen.press("\r")
                presses["sort"] += map(screen.press, ">" * 9 + "<" * 9 if rows == "all" else ">I" * 3)
                moves += map(screen.press, "j" * 50 + "k" * 5)
            screen.press("1")
    for what, answers in presses.items():
        seconds = percentile_95([it.seconds for it in answers])
        yield Figure(f"{what}, of {len(answers)}", 1000 * seconds, "ms", at_most=60)
        yield Figure(f"{what} / repaint", seconds / repaint, at_most=2)
    yield Figure("from `a` until the jobs without GPUs show", seconds_to_show_all, "s")
    cpu = percentile_95([it.cpu_seconds for it in moves])
    yield Figure(f"cursor move, of {len(moves)}: processor time", 1000 * cpu, "ms", at_most=10)


def start(sites):
    """First frame, and `--help`"""
    site = sites(SIZE)

    def one_round():
        with Terminal([site.gpufleet], site.environment) as screen:
            screen.wait_for("q quit")
        others = (
            [sys.executable, "-c", "import textual.app"],
            [site.gpufleet, "--help"],
            [sys.executable, "-c", "pass"],
        )
        return screen.age, *(seconds_to_run(command, site.environment) for command in others)

    frame, textual, usage, python = map(median, zip(*(one_round() for _ in range(3 * ROUNDS)), strict=True))
    yield Figure("python -c pass", python, "s", better=None)
    yield Figure("python -c 'import textual.app'", textual, "s", better=None)
    yield Figure("first frame", frame, "s")
    yield Figure("--help", usage, "s")
    yield Figure("first frame / import", frame / textual, at_most=1.28)
    yield Figure("--help / import", usage / textual, at_most=0.15)


def watcher(sites):
    """`gpufleet watch`, with an alert and a textfile"""
    site = sites(SIZE)
    home, path = Path(site.environment["HOME"]), site.folder / "watcher.yaml"
    config = json.loads((home / ".config/gpufleet/config.yaml").read_text())
    path.write_text(json.dumps(config | {"team": {"store": str(home)}, "alerts": [{"command": ["true"]}]}))
    command = [site.gpufleet, "--config", path, "watch", "--textfile", home / "gpufleet.prom"]
    with Terminal(command, site.environment) as process:
        process.wait_for("acts now")
        process.leave_alone(IDLE_SECONDS)
        yield Figure("processor, left alone", 100 * process.leave_alone(WATCH_SECONDS), "%", at_most=5)
        with Churn(site):
            yield Figure("processor, with 50 pod changes a second", 100 * process.leave_alone(60), "%")
        yield Figure("memory at its peak", process.megabytes(), "MB", at_most=150)


def growth(sites):
    """From 100 to 1,000 to 5,000 nodes"""
    costs = {}
    for size in GROWTH:
        site = sites(size)
        (seconds,), megabytes = _in_turns(site, site.once()), megabytes_to_run(site.once(), site.environment)
        loads = []
        for _ in range(SLOW_ROUNDS):
            with _dashboard(site, "jobs") as screen:
                loads.append((screen.loaded_after, screen.megabytes()))
        load_time, load_memory = map(median, zip(*loads, strict=True))
        costs[size] = [
            Figure("--once time", seconds, "s"),
            Figure("--once memory", megabytes, "MB"),
            Figure("dashboard time to load", load_time, "s"),
            Figure("dashboard memory", load_memory, "MB"),
        ]
        yield from (it._replace(what=f"{size:,} nodes: {it.what}") for it in costs[size])
    for small, large in itertools.pairwise(GROWTH):
        for before, after in zip(costs[small], costs[large], strict=True):
            yield Figure(
                f"{small:,} to {large:,}: {after.what}", after.value / before.value, "x", large / small
            )


def work(sites):
    """Work per change, by the size of the fleet"""
    per_change = []
    for size in GROWTH:
        share, delays, rate = _under_churn(sites(size), "jobs")
        per_change.append(10 * share / rate)
        yield Figure(f"{size:,} nodes: processor time per change", per_change[-1], "ms")
        yield Figure(f"{size:,} nodes: slowest of {len(delays)} new jobs to show", max(delays), "s")
    yield Figure("largest fleet / smallest", per_change[-1] / per_change[0], at_most=1.2)


def log(sites):
    """A log of 20,000 lines a second, for a minute"""
    site = sites(SIZE)
    if not site.has_worker:
        yield Figure("not measured: clusters without a real kubelet", 1, at_most=0)
        return
    with _log_of(site, "quiet", "sleep 600", r"step \d+ ") as screen:
        usual = percentile_95(_key_delays(screen, LOG_SECONDS / 3))
    # From the last words on, the viewer holds all that it ever will.
    with _log_of(site, "noisy", "sleep 0.1", "older dropped") as screen:
        first, began, memory = _line_on(screen), time.perf_counter(), screen.megabytes("VmRSS")
        delays = _key_delays(screen, LOG_SECONDS)
        rate = (_line_on(screen) - first) / (time.perf_counter() - began)
        yield Figure("lines shown", rate, "a s", better="more")
        yield Figure("short of 20,000 by", max(0, LOG_LINES_PER_SECOND - rate), "a s", at_most=0)
        yield Figure(
            f"key to screen, 95th percentile of {len(delays)}", 1000 * percentile_95(delays), "ms", 60
        )
        yield Figure("the same beside a log that stands still", 1000 * usual, "ms")
        yield Figure("key to screen, fast log / still log", percentile_95(delays) / usual, at_most=1.5)
        yield Figure("memory once the buffer is full", memory, "MB")
        yield Figure("memory a minute later / then", screen.megabytes("VmRSS") / memory, at_most=1.1)


def _key_delays(screen, seconds):
    until, delays = time.perf_counter() + seconds, []
    while time.perf_counter() < until:
        for key, answer in (("f", "paused"), ("f", "following"), ("w", "unwrap"), ("w", "w wrap")):
            screen.leave_alone(0.23)
            pressed = time.perf_counter()
            screen.type(key)
            screen.wait_for(answer)
            delays.append(time.perf_counter() - pressed)
    return delays


def _line_on(screen):
    screen.type("")
    return int(screen.wait_for(r"step (\d+) ")[1])


@contextmanager
def _log_of(site, name, pause, awaited):
    """The viewer, on a pod that writes a burst of lines after each `pause`."""
    pod = Pod(name, NAMESPACES[0], WORKER_NODE, 1)
    burst = LOG_LINES_PER_SECOND // 9  # ten bursts a second, less the time to start each
    line = "step & loss 0.1234 lr 0.0003 grad_norm 1.25 tokens_per_second 123456 memory 71.2GiB"
    script = (
        f"n=0; while :; do seq $n $((n+{burst - 1})) | sed 's/.*/{line}/' & n=$((n+{burst})); {pause}; done"
    )
    writer = container("main", script) | {"resources": {"limits": {"nvidia.com/gpu": pod.gpus}}}
    spec = {"nodeName": pod.node, "containers": [writer], "activeDeadlineSeconds": 5 * LOG_SECONDS}
    site.api.create(pod.collection, {"metadata": {"name": pod.name}, "spec": spec})
    try:
        with _dashboard(site, "jobs") as screen:
            screen.type(f"/{name}\r")
            screen.leave_alone(1)
            screen.type("l")
            screen.wait_for(awaited)
            yield screen
    finally:
        site.api.delete(pod.path)


# The largest cluster comes last: even idle, it would take processor time from the others.
ROWS = {row.__name__: row for row in (once, dashboard, idle, churn, keys, start, log, watcher, growth, work)}
