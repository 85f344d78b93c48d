# `probe KEY OPTION...` prints KEY, the step's GPUs and a card's row for each card that a step sees. Takes seconds.
leave_job

# The step never fails, since that would show in the job's own exit code.
probe() {
  key=$1; shift
  timeout -k 1 "$seconds" srun "$@" --immediate=3 --chdir=/ sh -c '
    LC_ALL=C timeout "$1" nvidia-smi --format=csv,noheader,nounits \
      --query-gpu=index,utilization.gpu,memory.used,memory.total,temperature.gpu,power.draw |
      while read -r row; do echo "$0|$SLURM_STEP_GPUS|$row"; done
    exit 0' "$key" $((seconds - 3)) 2>/dev/null
}
