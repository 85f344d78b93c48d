# What every script starts with. The connection has defined `section`.

fail() { printf 'gpufleet: %s\n' "$1" >&2; exit 1; }

variables() { env | sed -n 's/^\(S[A-Z]*_[A-Za-z0-9_]*\)=.*/\1/p'; }

# These would silently filter a listing, or change a job.
for name in $(variables); do
  case $name in
    SQUEUE_* | SINFO_* | SACCT_* | SCANCEL_* | SBATCH_* | SCONTROL_* | SRUN_* | SLURM_CLUSTERS) unset "$name" ;;
  esac
done

# Slurm may be on the PATH only of a login shell, which may print anything.
for shell in "${SHELL:-sh}" bash; do
  command -v squeue >/dev/null && break
  login=$("$shell" -l -c 'echo; exec env' </dev/null 2>/dev/null)
  for name in PATH LD_LIBRARY_PATH SLURM_CONF SLURM_CONF_SERVER; do
    value=$(printf '%s\n' "$login" | sed -n "s/^$name=//p" | tail -n 1)
    [ -z "$value" ] || export "$name=$value"
  done
done
command -v squeue >/dev/null || fail "squeue is not on the PATH, not even of a login shell. Is it a login node?"

# `ask NAME COMMAND...` prints the command's output, and then its exit code and errors, as two sections.
ask() {
  _name=$1; shift
  section "$_name"
  { said=$(export TZ=UTC0 LC_ALL=C SLURM_TIME_FORMAT=%s SLURM_BITSTR_LEN=0; "$@" 2>&1 >&4); _status=$?; } 4>&1
  section "$_name status"
  printf '%s %s' "$_status" "$said"
  return "$_status"
}

# A path from the config, in which ~ is the home folder there.
expand() { case $1 in '~/'*) printf '%s\n' "$HOME/${1#??}" ;; *) printf '%s\n' "$1" ;; esac; }

# gpufleet itself may be running in a job, whose variables srun would take for options.
leave_job() {
  for name in $(variables); do
    case $name in SLURM_CONF* | SLURM_JWT) ;; SLURM_*) unset "$name" ;; esac
  done
}
