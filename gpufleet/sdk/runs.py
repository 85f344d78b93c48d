"""Runs: what `exec` starts beside a job, in POSIX sh.

Each has a numbered folder in the job's workdir, with its `log`, its `pid` and at last its `exit` code.
"""

from gpufleet.sdk.archive import FAIL

__all__ = ["PIPE_VARIABLE", "SERVE"]

FOLDER = ".gpufleet-runs"
PIPE_VARIABLE = "GPUFLEET_RUN_PIPE"
DEV_VARIABLE = "GPUFLEET_DEV"  # set in a dev box, which takes runs once the folder has a file named `ready`
NOT_READY = 75

_MAKE_FOLDER = f"mkdir -p {FOLDER} && echo '*' >{FOLDER}/.gitignore"
# `follow RUN OFFSET` prints a log until its run has ended.
_FOLLOW = """\
going() { [ ! -s "$1/exit" ] && kill -0 "$(cat "$1/pid")" 2>/dev/null; }
follow() {
  { tail -c "+$(($2 + 1))" || return
    while going "$1"; do sleep 0.2 2>/dev/null || sleep 1; cat || return; done
    cat; } <"$1/log"
}
"""

# Runs are copied into the box's own log, which is the one that a dashboard shows and a teardown saves.
STAY_UP = f"""{_FOLLOW}\
{_MAKE_FOLDER} && : >{FOLDER}/ready || exit
echo "gpufleet: the dev box is ready"
number=1
while :; do
  run={FOLDER}/$number
  if [ ! -s "$run/pid" ]; then sleep 1; continue; fi
  echo "gpufleet: run $number has started"
  {{ follow "$run" 0; echo "gpufleet: run $number has ended with exit code $(cat "$run/exit")"; }} &
  number=$((number + 1))
done
"""

_RUNNER = 'trap : TERM; _exit=$1/exit; shift; "$@"; echo $? >"$_exit"'

# `start_run` takes `run`, `number` and `order`.
_START_RUN = f"""\
nl='
'
start_run() {{
  (
    _detach=$(command -v setsid) _run=$run
    export GPUFLEET_RUN="$number" GPUFLEET_WORKDIR="$PWD"; eval "$order"
    trap '' HUP; exec $_detach /bin/sh -c '{_RUNNER}' run "$_run" "$@"
  ) </dev/null >>"$run/log" 2>&1 3<&- &
  echo $! >"$run/pid"
}}
"""

# For a job whose scheduler kills what a later login leaves behind, and which so has to start its runs itself.
# The job sets PIPE_VARIABLE to a free path, and runs this in the background.
SERVE = f"""{_START_RUN}\
mkfifo "${PIPE_VARIABLE}" && exec 3<>"${PIPE_VARIABLE}" || exit
while IFS= read -r run <&3; do
  (number=${{run##*/}}; IFS= read -r order <"$run/order" && cd "${{run%/*/*}}" && start_run && wait) &
done
"""

# Its input is one line of shell, which sets `size`, the run's variables and its command, and then an archive
# of that size. So no secret is in an argv or a file. Its last line of output is the run's number.
START = f"""{FAIL}{_START_RUN}\
[ -z "${DEV_VARIABLE}" ] || [ -f {FOLDER}/ready ] || exit {NOT_READY}
{_MAKE_FOLDER} && draft=$(mktemp {FOLDER}/files-XXXXXX) || fail "cannot write to $PWD"
trap 'rm -f "$draft"' EXIT; trap 'exit 2' HUP TERM PIPE
IFS= read -r order && eval "${{order%%;*}}" && head -c "$size" >"$draft" &&
  [ "$(wc -c <"$draft")" -eq "$size" ] || fail "the files did not all arrive: check the free disk"
[ "$size" -eq 0 ] || tar -xzpf "$draft" || fail "cannot unpack the files: that takes tar, gzip and free disk"
number=1
until run=$PWD/{FOLDER}/$number; mkdir "$run" 2>/dev/null; do
  [ -d "$run" ] || fail "cannot write to $PWD"
  number=$((number + 1))
done
: >"$run/log"
if [ -p "${PIPE_VARIABLE}" ]; then
  mkfifo "$run/order" && printf '%s\\n' "$run" >"${PIPE_VARIABLE}" && printf '%s\\n' "$order" >"$run/order" ||
    fail "cannot hand the run to the job"
  until [ -s "$run/pid" ]; do sleep 0.1 2>/dev/null || sleep 1; done
  rm -f "$run/order"
else
  start_run
fi
printf '\\n%s\\n' "$number"
"""

# These take `number`.
_FIND = f'{FAIL}{_FOLLOW}run={FOLDER}/$number\n[ -s "$run/pid" ] || fail "there is no such run"\n'
LOG_MARK = "gpufleet-log"

# Takes `offset`, or else `lines`, and `follows`. A first line gives the offset.
READ = f"""{_FIND}\
[ -z "$lines" ] || offset=$(($(wc -c <"$run/log") - $(tail -n "$lines" "$run/log" | wc -c)))
[ "$offset" -ge 0 ] || offset=0
printf '\\n{LOG_MARK} %s\\n' "$offset"
if [ -n "$follows" ]; then follow "$run" "$offset"; else tail -c "+$((offset + 1))" "$run/log"; fi
"""

# Its last line is `running`, the exit code, or `lost` if what would have recorded that was killed.
STATE = f"""{_FIND}echo
if going "$run"; then echo running; else cat "$run/exit" 2>/dev/null || echo lost; fi
"""

END = f"""{_FIND}\
signal() {{ going "$run" && pid=$(cat "$run/pid") && {{ kill "-$1" "-$pid" || pkill "-$1" -P "$pid"; }}; }}
signal TERM; waited=0
while going "$run" && [ $((waited += 1)) -le 10 ]; do sleep 1; done
! signal KILL || echo 137 >"$run/exit"
"""
