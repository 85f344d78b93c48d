"""A task as one command and its environment, the same on every provider.

The script is POSIX sh, since an image may have nothing else. Its own variables start with `_`,
so as not to overwrite the task's. It reads these:

GPUFLEET_BUNDLE       the archive of the task's local files
GPUFLEET_FOLDERS      a file in which to note the workdir and the home folder, for when the job has ended
GPUFLEET_WORKDIR      where the task runs; ~/sky_workdir by default
SKYPILOT_NODE_IPS     with several nodes, their addresses, or names that it resolves
"""

import json
import math
import re
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

from gpufleet.errors import Rejected
from gpufleet.model import GitSource, Task
from gpufleet.sdk.buckets import attach_bucket, fetching_functions
from gpufleet.sdk.runs import DEV_VARIABLE, STAY_UP

__all__ = [
    "BEST_SHELL",
    "IN_WORKDIR",
    "MASTER_PORT",
    "MASTER_VARIABLES",
    "PEER_VARIABLES",
    "RANK_VARIABLES",
    "WITH_JOB_VARIABLES",
]

MASTER_PORT = 29500
RANK_VARIABLES = ("SKYPILOT_NODE_RANK", "SKYPILOT_SETUP_NODE_RANK", "NODE_RANK", "PET_NODE_RANK")
MASTER_VARIABLES = ("MASTER_ADDR", "PET_MASTER_ADDR")
PEER_VARIABLES = ("SKYPILOT_NODE_IPS", "SKYPILOT_SETUP_NODE_IPS")
MAX_SCRIPT_BYTES = 128_000  # Linux passes no single argument above 128 KiB.
PEER_WAIT_SECONDS = 1800
# A node's name stops resolving when it ends, and its peers may have cached "no such name" for 30 s.
PEER_LINGER_SECONDS = 35
# For what is run in a job's container later. A plain command has no workdir, and stays in the image's own.
IN_WORKDIR = 'cd "${GPUFLEET_WORKDIR:-$HOME/sky_workdir}" 2>/dev/null; '
# For a login beside a job: takes on the variables of a process of the job's that has the assignment $mark.
# Through eval, which is built in, so that no secret reaches an argv.
WITH_JOB_VARIABLES = r"""
for environ in $(grep -lzxF "$mark" /proc/[0-9]*/environ 2>/dev/null); do
  _exports=$(LC_ALL=C sed -zE "/^(SSH_[A-Z_]*|TERM|(OLD)?PWD|SHLVL|_|(SHELL|BASH)OPTS|E?UID|PPID)=/d
    /^[A-Za-z_][A-Za-z0-9_]*=/!d; s/'/'\\\\''/g; s/=/='/; s/^/export /; s/\$/';/" "$environ" 2>/dev/null |
    tr -d '\0')
  case $_exports in
    *"export GPUFLEET_RUN="*) ;;
    *"export SKYPILOT_TASK_ID="*) eval "$_exports"; break ;;
  esac
done
"""
BEST_SHELL = "command -v bash >/dev/null 2>&1 && exec bash; exec sh"

_MOUNTS_FOLDER = ".gpufleet-mounts"

# A shell runs no trap while a command is in the foreground, so each step runs in the background.
_SUPERVISION = """\
fail() { printf 'gpufleet: %s\\n' "$1" >&2; exit "${2:-1}"; }
end_tree() {
  set -- "$1" $(cat /proc/"$1"/task/*/children 2>/dev/null || pgrep -P "$1" 2>/dev/null)
  kill "$1" 2>/dev/null; shift
  for _descendant do end_tree "$_descendant"; done
}
step() {
  (exec "$@") & _child=$!
  until _interrupted=; wait "$_child"; _status=$?; [ -z "$_interrupted" ]; do :; done
  _child=
  [ -z "$_stopping" ] || exit $((_status ? _status : 143))
  return "$_status"
}
_child= _stopping=
trap '_stopping=1 _interrupted=1; [ -n "$_child" ] || exit 143; end_tree "$_child"' TERM INT HUP
"""

# An image run as an arbitrary user has no home folder to write to.
_ENTER_WORKDIR = """\
_task_folder=${GPUFLEET_WORKDIR:-$HOME/sky_workdir}
mkdir -p "$_task_folder" 2>/dev/null || _task_folder=${GPUFLEET_WORKDIR:-$(mktemp -d)}
[ -n "$_task_folder" ] && cd "$_task_folder" ||
  fail "cannot create the workdir: set GPUFLEET_WORKDIR to a writable folder"
[ -z "$GPUFLEET_FOLDERS" ] || printf '%s\\n' "$PWD" "$HOME" 2>/dev/null >"$GPUFLEET_FOLDERS"
"""

# An address is kept, since getent would look up its name. busybox has no getent, and with no ping
# either, the names are used as they are.
_FIND_PEERS = f"""\
address_of() {{
  case $1 in *:*) echo "$1"; return ;; *[!0-9.]*) ;; *) echo "$1"; return ;; esac
  if command -v getent >/dev/null; then getent hosts "$1" | {{ read -r _address _rest; echo "$_address"; }}
  elif command -v ping >/dev/null; then ping -c 1 -w 1 "$1" 2>/dev/null | sed -n '1s/^[^(]*(//; 1s/).*//p'
  else echo "$1"; fi
}}
_give_up=$(($(date +%s) + ${{GPUFLEET_PEER_WAIT_SECONDS:-{PEER_WAIT_SECONDS}}})) _addresses=
for _peer in $SKYPILOT_NODE_IPS; do
  _told=
  until _address=$(address_of "$_peer"); [ -n "$_address" ]; do
    [ "$(date +%s)" -lt "$_give_up" ] || fail "node $_peer did not appear: it has not started, or DNS fails"
    [ -n "$_told" ] || echo "gpufleet: waiting for node $_peer" >&2
    _told=1; step sleep 1
  done
  _addresses="$_addresses $_address"
done
SKYPILOT_NODE_IPS=$(printf '%s\\n' $_addresses)
export SKYPILOT_NODE_IPS SKYPILOT_SETUP_NODE_IPS="$SKYPILOT_NODE_IPS"
_stay_until=$(($(date +%s) + ${{GPUFLEET_PEER_LINGER_SECONDS:-{PEER_LINGER_SECONDS}}}))
"""
_STAY_FOR_PEERS = 'while [ "$(date +%s)" -lt "$_stay_until" ]; do step sleep 1; done\n'

# Only in a container: nothing is installed on someone's machine.
_GET_GIT = """\
if ! command -v git >/dev/null && command -v apt-get >/dev/null; then
  echo "gpufleet: installing git, which the image lacks" >&2
  step apt-get update -qq && step env DEBIAN_FRONTEND=noninteractive \\
    apt-get install -qq -y --no-install-recommends git ca-certificates >/dev/null
fi
"""

# The empty helper sets aside those of the machine, which could store the token.
_CLONE = """\
command -v git >/dev/null || fail "the workdir is a git repository, but there is no git here: \
use an image that has git, or a local workdir"
_with_token='!f() { echo username=x-access-token; echo "password=$GIT_TOKEN"; }; f'
_helper=credential.helper
remote_git() {
  [ -z "$GIT_TOKEN" ] || [ -z "$_helper" ] || set -- -c "$_helper=" -c "$_helper=$_with_token" "$@"
  step env GIT_TERMINAL_PROMPT=0 git "$@"
}
[ -d .git ] || remote_git clone -q -- "$_url" . || fail "cannot clone $_url"
[ -z "$_ref" ] || git checkout -q "$_ref" -- 2>/dev/null ||
  { remote_git fetch -q origin "$_ref" && git checkout -q FETCH_HEAD; } || fail "$_url has no ref $_ref"
_helper=${_server:+credential.$_server.helper}
[ ! -f .gitmodules ] || remote_git submodule -q update --init --recursive ||
  fail "cannot clone the submodules of $_url"
"""

_UNPACK = """\
[ -f "$GPUFLEET_BUNDLE" ] || fail "the task's files did not arrive"
step tar -xzpf "$GPUFLEET_BUNDLE" || fail "cannot unpack the task's files: that takes tar, gzip and free disk"
"""

_PLACE = """\
place() {
  if [ -d "$1" ]; then mkdir -p "$2" && cp -RPf "$1/." "$2"
  else mkdir -p "${2%/*}/" && cp -f "$1" "$2"; fi ||
    fail "cannot write the file mount $2: choose a destination that this user may write to"
}
"""

# Installers append to ~/.bashrc, below the line that ends it unless the shell is interactive, so that line is
# disarmed. What follows it was written for a person: it may not end the job, or change its folder or cards.
_READ_BASHRC = (
    "if [ -r ~/.bashrc ]; then "
    "_rc=$(<~/.bashrc) _kept=$(declare -p PWD {pinning} {names} 2>/dev/null); "
    """_rc=${{_rc/'case $- in'/case i in}} _rc=${{_rc/'$- != *i*'/i != *i*}}; """
    """_rc=${{_rc/'-z "$PS1"'/-z i}}; """
    'exec() {{ :; }}; exit() {{ :; }}; . <(printf "%s\\n" "$_rc") || :; unset -f exec exit; '
    "set +eux; trap - EXIT ERR; unset {pinning}; "
    'eval "$_kept"; cd "$PWD"; unset _rc _kept; fi; '
    '[ "$(type -t conda)" != file ] || . "$(conda info --base)/etc/profile.d/conda.sh"; '
)
_PINNING = "CUDA_VISIBLE_DEVICES ROCR_VISIBLE_DEVICES HIP_VISIBLE_DEVICES"

# One line, so that errors give the task's own line numbers. The trap makes the shell outlast a command
# that is saving its state.
_CHOOSE_SHELL = """\
_shell=sh _prelude='trap exit TERM; '
if command -v bash >/dev/null; then _shell=bash _prelude={bash_prelude}$_prelude; fi
"""


def job_command(task: Task, *, await_bundle: str = "", in_container: bool = False) -> list[str]:
    """The task's own arguments where they suffice, else a script. Empty if the task runs nothing itself.

    `await_bundle` is shell text for a provider whose upload arrives after the start. It may call
    `step COMMAND...` and `fail MESSAGE`, and must set GPUFLEET_BUNDLE. `in_container` is for a provider
    that uses an image even if the task names none.
    """
    if not (task.command or task.run or task.setup or task.dev):
        return []
    if task.command and not (task.setup or task.has_files):
        return list(task.command)
    script = "".join(_script_parts(task, await_bundle, in_container or bool(task.image)))
    if "\0" in script:
        raise Rejected(
            "The task's commands hold a NUL character, which no program can be given", "Remove it."
        )
    if len(script.encode(errors="replace")) > MAX_SCRIPT_BYTES:
        raise Rejected(
            f"The task's setup and run are longer than {MAX_SCRIPT_BYTES // 1000} kB together",
            "Move them into a script in the workdir.",
        )
    return ["sh", "-c", script]


def job_environment(
    task: Task, *, launch_id: str, provider: str, region: str | None, rank: int = 0, peers: Sequence[str] = ()
) -> dict[str, str]:
    """The variables of a task on one node, without its secrets. The task's own values win.

    For several nodes, `peers` has the IP address of each, in order of rank. A provider that does not know
    them yet replaces RANK_VARIABLES, MASTER_VARIABLES and PEER_VARIABLES itself.
    """
    gpus, addresses = math.ceil(task.gpus), peers or ["127.0.0.1"]
    cluster = {"cluster_name": task.name, "cloud": provider, "region": region, "zone": None}
    provided = {
        "PYTHONUNBUFFERED": "1",
        "SKYPILOT_TASK_ID": f"sky-{launch_id}_{task.name}_1",
        "SKYPILOT_CLUSTER_INFO": json.dumps(cluster),
        **dict.fromkeys(("SKYPILOT_NUM_NODES", "PET_NNODES"), str(task.nodes)),
        **dict.fromkeys(("SKYPILOT_NUM_GPUS_PER_NODE", "SKYPILOT_SETUP_NUM_GPUS_PER_NODE"), str(gpus)),
        "PET_NPROC_PER_NODE": str(max(1, gpus)),
        **dict.fromkeys(RANK_VARIABLES, str(rank)),
        **dict.fromkeys(MASTER_VARIABLES, addresses[0]),
        **dict.fromkeys(PEER_VARIABLES, "\n".join(addresses)),
        **dict.fromkeys(("MASTER_PORT", "PET_MASTER_PORT"), task.env.get("MASTER_PORT", str(MASTER_PORT))),
    }
    if task.dev:
        provided[DEV_VARIABLE] = "1"
    if len(peers) > 1:  # Addresses need no DNS record to stay.
        provided["GPUFLEET_PEER_LINGER_SECONDS"] = "0"
    return {name: value for name, value in {**provided, **task.env}.items() if name not in task.secrets}


def bundled_mounts(task: Task) -> Iterator[tuple[str, Path, str]]:
    """Each file mount's path in the bundle, its source and its destination. The workdir is the root."""
    for index, (destination, source) in enumerate(sorted(task.file_mounts.items())):
        name = "files" if source.name in ("", "..") else source.name
        yield f"{_MOUNTS_FOLDER}/{index}/{name}", source, destination


def _script_parts(task: Task, await_bundle: str, in_container: bool) -> Iterator[str]:
    yield _SUPERVISION
    if task.nodes > 1:
        yield _FIND_PEERS
    yield _ENTER_WORKDIR
    if isinstance(task.workdir, GitSource):
        yield _GET_GIT * in_container + _clone(task.workdir)
    if task.uploads:
        yield await_bundle + _UNPACK
    yield from _mounts(task, in_container)
    yield from _steps(task)
    if task.nodes > 1:
        yield _STAY_FOR_PEERS


def _mounts(task: Task, in_container: bool) -> Iterator[str]:
    """Local files come before the buckets, whose credentials they may be, unless they go into one."""
    placed: dict[bool, str] = {False: _PLACE * bool(task.file_mounts), True: ""}
    for bundled, _, destination in bundled_mounts(task):
        is_in_bucket = any(map(PurePosixPath(destination).is_relative_to, task.buckets))
        placed[is_in_bucket] += f"place {shlex.quote(bundled)} {_destination(destination)}\n"
    yield placed[False]
    if task.buckets or task.downloads:
        yield fetching_functions(with_buckets=bool(task.buckets), in_container=in_container)
    for destination, bucket in sorted(task.buckets.items()):
        yield attach_bucket(bucket, _destination(destination))
    for destination, url in task.downloads.items():
        yield f"fetch_url {shlex.quote(url)} {_destination(destination)}\n"
    yield placed[True] + f"rm -rf {_MOUNTS_FOLDER}\n" * bool(task.file_mounts)


def _clone(source: GitSource) -> str:
    ref = source.ref or ""
    if ref.startswith("-"):
        raise Rejected(f"The workdir's ref {ref!r} is not a branch, a tag or a commit")
    # A submodule can be anywhere, and only one on the repository's own server is sent the token.
    web = re.match(r"(https?://)(?:[^/]*@)?([^/]+)", source.url)
    server = web[1] + web[2] if web else ""
    return f"_url={shlex.quote(source.url)} _ref={shlex.quote(ref)} _server={shlex.quote(server)}\n{_CLONE}"


def _destination(path: str) -> str:
    if path == "~" or path.startswith("~/"):
        return f'"$HOME"/{shlex.quote(path[2:])}'
    return shlex.quote(path if path.startswith("/") else f"./{path}")


def _steps(task: Task) -> Iterator[str]:
    if task.setup or not task.command:
        # A search path is there to be added to.
        own = (
            name for name in (*task.env, *task.secrets) if name.isidentifier() and not name.endswith("PATH")
        )
        prelude = _READ_BASHRC.format(pinning=_PINNING, names=" ".join(own))
        yield _CHOOSE_SHELL.format(bash_prelude=shlex.quote(prelude))
    if task.setup:
        yield f'{_in_shell(task.setup, "setup")} || fail "setup failed with exit code $_status" "$_status"\n'
    if task.dev:
        yield f"step sh -c {shlex.quote(STAY_UP)} dev || exit\n"
    elif task.command:
        yield f"step {shlex.join(task.command)} || exit\n"
    elif task.run:
        yield f"{_in_shell(task.run, 'run')} || exit\n"


def _in_shell(text: str, name: str) -> str:
    return f'step "$_shell" -c "$_prelude"{shlex.quote(text)} {name}'
