"""Running a command once in a container that RunPod restarts whenever it exits.

The wrapper never exits by itself. It keeps the command's stage in a file on the pod's volume, which a
restart does not wipe, and also writes the exit code to the log.
"""

import re
from typing import NamedTuple

STATE_VARIABLE = "GPUFLEET_STATE"
BUNDLE_VARIABLE = "GPUFLEET_BUNDLE"
STAGE_FILE = "stage"
FILES_WAIT_SECONDS = 3600

_END_MARK = re.compile(r"gpufleet-exit-([0-9a-f]{12})=(\d{1,3})\s*$")

_SCRIPT = f"""\
stage=${STATE_VARIABLE}/{STAGE_FILE} stopping=
trap stopping=1 TERM INT
await() {{
  (exec "$@") & child=$!
  [ -n "$stopping" ] || wait "$child"; code=$?
  [ -z "$stopping" ] || {{ kill "$child" 2>/dev/null; wait "$child"; code=143; }}
}}
run() {{
  mkdir -p "${STATE_VARIABLE}" && echo waiting >"$stage" ||
    echo "gpufleet: cannot write to the volume, so a restart of this pod would run the command again"
  waited=0
  while [ -n "${BUNDLE_VARIABLE}" ] && [ ! -f "${BUNDLE_VARIABLE}" ]; do
    [ $((waited += 1)) -le {FILES_WAIT_SECONDS} ] || break
    await sleep 1; [ -z "$stopping" ] || exit 143
  done
  echo running >"$stage"
  await "$@"
}}
code=$(cat "$stage" 2>/dev/null) || code=waiting
case $code in
  waiting) run "$@" ;;
  running | '') code=137; echo "gpufleet: the container restarted, and the command is not run again" ;;
esac
echo "$code" >"$stage"
echo "gpufleet-exit-$0=$code"
until [ -n "$stopping" ]; do await sleep 5; done
"""


class Stage(NamedTuple):
    started: bool
    exit_code: int | None = None


def wrap(command: list[str], launch_id: str) -> dict[str, list[str]]:
    """The fields of a launch that put `command` in the place of the image's own."""
    return {"entrypoint": ["sh", "-c"], "cmd": [_SCRIPT, launch_id, *command]}


def read_stage(text: str) -> Stage | None:
    """What the stage file says."""
    word = text.strip()
    if re.fullmatch(r"[0-9]{1,3}", word):
        return Stage(started=True, exit_code=int(word))
    return Stage(started=word == "running") if word in ("waiting", "running") else None


def split_end_mark(line: str, launch_id: str | None) -> tuple[str, int | None]:
    """A log line without the mark, which follows the last output if that did not end its line."""
    match = _END_MARK.search(line)
    return (line[: match.start()], int(match[2])) if match and match[1] == launch_id else (line, None)
