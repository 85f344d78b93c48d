# A launched job. Slurm runs this as the batch script, and its copy in the job's folder runs on each node.
# Takes folder, name, nodes, gpus, cpus, runtime, image, driver and mounts, and the functions `task` and `serve`.

fail() { printf 'gpufleet: %s\n' "$1" >&2; exit 1; }

# The nodes share one disk, so each rank has a log, a workdir and variables of its own.
locate() {
  rank=$1 suffix=
  [ "$rank" = 0 ] || suffix=-$rank
  work=$folder/work$suffix
}

batch() {
  started=$(date +%s)
  trap : TERM # Slurm signals every process, and this one has to note the outcome.
  (on_every_node)
  code=$?
  # srun gives the highest code, which is that of a node that it killed.
  [ ! -s "$folder/failed" ] || read -r code <"$folder/failed"
  (cd "$folder" && rm -f variables* registry bundle image.sif runs*)
  echo "1 $SLURM_JOB_ID $started $(date +%s) $code $SLURM_JOB_PARTITION $SLURM_JOB_NODELIST $nodes $gpus $name" \
    >"$folder/ended"
  exit "$code"
}

on_every_node() {
  trap : TERM
  scontrol show hostnames "$SLURM_JOB_NODELIST" >"$folder/hosts" || fail "cannot list the job's nodes"
  [ -f "$folder/variables" ] || fail "its variables are gone, so it cannot run again. Launch it anew"
  rank=0
  while [ $((rank += 1)) -lt "$nodes" ]; do
    (umask 077; cp "$folder/variables" "$folder/variables-$rank") || fail "cannot write to $folder"
  done
  set --
  case $runtime in
    pyxis)
      set -- "--container-image=$image" "--container-name=${folder##*/}" "--container-mounts=$mounts" \
        --no-container-mount-home --container-remap-root --container-writable ;;
    apptainer | singularity) pull ;;
  esac
  # Without a step of its own, the task may start steps itself.
  [ "$nodes" -gt 1 ] || [ "$runtime" = pyxis ] || exec sh "$folder/job" node
  export SLURM_OVERLAP=1 # Or a step that the task starts would wait for this one.
  exec srun --nodes="$nodes" --ntasks="$nodes" --ntasks-per-node=1 ${cpus:+--cpus-per-task="$cpus"} \
    --kill-on-bad-exit=1 --wait=0 --mpi=none "$@" sh "$folder/job" node
}

pull() {
  command -v "$runtime" >/dev/null || fail "there is no $runtime on $(uname -n)"
  case $image in /*) return ;; esac
  echo "gpufleet: pulling $image"
  (
    [ ! -f "$folder/registry" ] || . "$folder/registry"
    exec "$runtime" --quiet pull "$folder/image.sif" "$image"
  ) || fail "cannot pull $image"
  rm -f "$folder/registry"
}

in_apptainer() {
  case $image in /*) ;; *) image=$folder/image.sif ;; esac
  mkdir -p "$folder/home$suffix" "$work"
  exec "$program" --silent exec $driver --writable-tmpfs --home "$folder/home$suffix" --bind "$mounts" \
    --pwd "$PWD" "$image" "$@"
}

node() {
  locate "${SLURM_NODEID:-0}"
  exec >>"$folder/log$suffix" 2>&1
  case $runtime in
    apptainer | singularity) program=$runtime; in_apptainer sh "$folder/job" rank "$rank" ;;
    pyxis) ;;
    *) ! command -v bash >/dev/null || exec bash -l "$folder/job" rank "$rank" "$PATH" ;; # for `module`
  esac
  as_rank "$rank"
}

as_rank() {
  locate "$1"
  [ -z "$2" ] || PATH=$2:$PATH
  mkdir -p "$work" && cd "$work" || fail "cannot write to $folder"
  export GPUFLEET_JOB="$work" GPUFLEET_WORKDIR="$work" GPUFLEET_BUNDLE="$folder/bundle"
  export GPUFLEET_RUN_PIPE="$folder/runs$suffix" GPUFLEET_PEER_LINGER_SECONDS=0
  _peers=$(cat "$folder/hosts") _master=$(head -n 1 "$folder/hosts")
  _port=$((20000 + SLURM_JOB_ID % 10000)) # Jobs share a node's ports.
  _folder=$folder _suffix=$suffix _rank=$rank # The task's variables may have any of the plain names.
  . "$_folder/variables$_suffix"
  rm -f "$_folder/variables$_suffix"
  trap : TERM
  (serve) </dev/null &
  _server=$!
  (task sh -c ': >"$0"; exec "$@"' "$_folder/started$_suffix")
  _code=$?
  kill "$_server" 2>/dev/null
  [ "$_code" = 0 ] || (set -C; echo "$_code" >"$_folder/failed") 2>/dev/null
  exit "$_code"
}

# For a later step: runs a script where the task runs, with its variables.
enter() {
  locate "$1"
  until [ -e "$folder/started$suffix" ]; do sleep 0.5; done
  program=$(command -v "$runtime") mark=GPUFLEET_JOB=$work
  _exports_of_job=$(with_job_variables; printf '%s' "$_exports")
  case $runtime in
    apptainer | singularity)
      cd "$work" || exit
      export GPUFLEET_EXPORTS="$_exports_of_job"
      in_apptainer sh -c 'eval "$GPUFLEET_EXPORTS"; unset GPUFLEET_EXPORTS; cd "$GPUFLEET_WORKDIR"; eval "$0"' "$2" ;;
  esac
  cd "$work" && eval "$_exports_of_job" && cd "${GPUFLEET_WORKDIR:-.}" && exec sh -c "$2"
}

case ${1:-batch} in
  batch) batch ;;
  node) node ;;
  rank) as_rank "$2" "$3" ;;
  enter) enter "$2" "$3" ;;
esac
