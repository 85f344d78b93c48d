# Writes the job's folder, and calls sbatch once with the options in "$@". `printf` is built in, so no variable
# reaches a command line. Takes folder, cluster, job, variables, registry, runtime and seconds.
root=${folder%/*}
mkdir -p "$root" && mkdir -m 700 "$folder" && cd "$folder" ||
  fail "cannot create $folder. Set job_folder to a place that you can write to, and that every node sees"
(
  umask 077
  echo "$cluster" >cluster && printf '%s' "$job" >job && printf '%s' "$variables" >variables &&
    { [ -z "$registry" ] || printf '%s' "$registry" >registry; } && { [ "$runtime" != pyxis ] || : >pyxis; } &&
    # The caller's environment may hold any key, and a site may archive what sbatch is sent.
    for name in PATH HOME USER LOGNAME SHELL LANG LD_LIBRARY_PATH SLURM_CONF SLURM_CONF_SERVER; do
      ! value=$(printenv "$name") || printf '%s=%s\0' "$name" "$value"
    done >environment
) || { cd; rm -rf "$folder"; fail "cannot write to $folder. Free some disk or quota there"; }

submit() { timeout -k 1 "$seconds" sbatch --parsable "--export-file=$folder/environment" "$@" <job; }
section ready
read -r _ <&3 || { cd; rm -rf "$folder"; exit 1; }
ask sbatch submit "$@"
if ask queue timeout -k 1 10 squeue -h -a -t all "--user=$(id -un)" -O 'JobID:|,WorkDir:|' >"$folder/queue"; then
  section queued
  grep -F "/${folder##*/}|" "$folder/queue"
  # A job that was cancelled before it started has left its secrets.
  find "$root" -mindepth 2 -maxdepth 2 -name variables -mmin +60 2>/dev/null | while IFS= read -r left; do
    other=${left%/*}
    if grep -qsxF "$cluster" "$other/cluster" && ! grep -qF "/${other##*/}|" "$folder/queue"; then
      rm -f "$left" "$other/registry" "$other/bundle"
    fi
  done
fi
rm -f "$folder/queue"
