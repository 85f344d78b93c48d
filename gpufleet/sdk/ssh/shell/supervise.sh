# Runs one job, detached, with its log as stdout and its folder locked on descriptor 7.
# Takes id, image, pull_as, uploads, upload_seconds, registry, registry_user, registry_password, secret_exports,
# the function `mount_all`, cards.sh, and as arguments those of the runtime's `create`, or of `env`.
exec </dev/null
read_runtime
# By descriptor, since after a teardown the folder's name may be another login's.
held=/proc/$$/fd/7
record() { printf '%s\n' "$@" >>"$held/state"; }
finish() { rm -f "$held"/private/bundle*; record "finished $(date +%s)" "exit $1"; exit; }
give_up() { printf 'gpufleet: %s\n' "$1"; record "failure $1"; finish 125; }
# Processes that the runtime leaves running must not inherit the lock.
engine() { $runtime "$@" 5<&- 7<&-; }
# sudo-rs cannot pass the environment on, and sudo would log the variables that it is asked to.
with_secrets() {
  if [ "$1" = sudo ]; then
    shift 2
    printf %s "$secret_exports" | sudo -n sh -c 'eval "$(cat)"; exec "$@"' gpufleet "$@"
  else
    eval "$secret_exports"
    exec "$@"
  fi
}
bundle=$folder/private/bundle
name=gpufleet-$id

# The runtime stores a registry login in a file, so that file is put in memory and removed after the pull.
pull() (
  if [ -n "$registry_user" ]; then
    # The config also says which daemon to use, as it does for rootless docker.
    contexts=${DOCKER_CONFIG:-$HOME/.docker}/contexts
    [ "$runtime" != docker ] || export DOCKER_CONTEXT="$(docker context show 2>/dev/null)"
    DOCKER_CONFIG=$(mktemp -d -p /dev/shm || mktemp -d -p "$folder/private") || exit
    trap 'rm -rf "$DOCKER_CONFIG"' EXIT
    trap 'exit 1' TERM
    export DOCKER_CONFIG REGISTRY_AUTH_FILE="$DOCKER_CONFIG/config.json"
    [ ! -d "$contexts" ] || ln -s "$contexts" "$DOCKER_CONFIG/contexts"
    case $runtime in sudo*) runtime="sudo -n env DOCKER_CONFIG=$DOCKER_CONFIG docker" ;; esac
    printf %s "$registry_password" |
      engine login --username="$registry_user" --password-stdin ${registry:+"$registry"} || exit
  fi
  engine pull "$pull_as"
)

await_files() {
  record "phase waiting for its files"
  quiet=0 size=
  until [ -f "$bundle" ]; do
    before=$size size=$(stat -c %s "$bundle.part" 2>/dev/null)
    if [ "$size" = "$before" ]; then quiet=$((quiet + 1)); else quiet=0; fi
    [ "$quiet" -lt $((upload_seconds * 5)) ] || give_up "its files did not arrive"
    sleep 0.2
  done
}

# Other launches honour the claim, but someone working by hand may have come during a long pull or upload.
check_cards() {
  for card in $cards; do
    ! is_taken "$card" || give_up "another process took one of its cards before it started"
  done
}

# Takes a path in the job and the host's folder. A runtime would create a folder that is missing.
mount_one() {
  [ -d "$2" ] || give_up "this machine has no folder $2"
  [ -z "$image" ] && ! [ "$1" -ef "$2" ] || return 0
  link='mkdir -p "${1%/*}/" && ln -sT "$2" "$1"'
  sh -c "$link" link "$@" 2>/dev/null || sudo -n sh -c "$link" link "$@" || give_up "cannot link $1 to $2"
}

run_container() {
  cd "$folder/private" || exit
  container=$(with_secrets $runtime create $pinning "$@" 7<&-) || give_up "the container could not be created"
  record "container $container"
  if [ -f "$bundle" ]; then
    chmod 644 "$bundle"
    engine cp "$bundle" "$name:/gpufleet-bundle.tar.gz" || give_up "its files could not be copied in"
    rm -f "$bundle"
  fi
  record "started $(date +%s)"
  engine start --attach "$name"; status=$?
  # The attachment breaks when the runtime's daemon restarts.
  if [ "$(engine container inspect --format '{{.State.Running}}' "$name" 2>/dev/null)" = true ]; then
    status=$(engine wait "$name") || exit
  fi
  record "oom $(engine container inspect --format '{{.State.OOMKilled}}' "$name" 2>/dev/null)"
  # Some versions of podman tell it only by a file in the folder where they were started.
  [ ! -e oom ] || record "oom true"
  finish "$status"
}

run_process() {
  workdir=$HOME/gpufleet-jobs/$id
  (umask 077; mkdir -p "$workdir") && cd "$workdir" || give_up "cannot create $workdir"
  # A rented container keeps its image's variables there, since SSH sessions lack them.
  [ ! -O /run/gpufleet/variables ] || . /run/gpufleet/variables
  # GPUFLEET_JOB marks what teardown must end, even if it has left this session.
  export GPUFLEET_JOB="$folder" GPUFLEET_WORKDIR="$workdir" GPUFLEET_BUNDLE="$bundle"
  record "started $(date +%s)"
  # The job inherits the lock, and so keeps its cards even if this supervisor is killed.
  (with_secrets env $pinning "$@")
  finish $?
}

record "supervisor $$"
mount_all
delayed=$uploads
if [ -n "$image" ] && ! engine image inspect "$image" >/dev/null 2>&1; then
  record "phase pulling its image"
  pull || give_up "cannot pull its image"
  delayed=yes
fi
[ -z "$uploads" ] || await_files
if [ -n "$count" ]; then await_turn; elif [ -n "$delayed" ]; then check_cards; fi
pin
record "phase starting"
if [ -n "$image" ]; then run_container "$@"; else run_process "$@"; fi
