# Creates the job's folder, which is its claim on its cards, and detaches its supervisor.
# Takes id, runtime, record, log_umask and supervisor. `printf` is built in, so secrets reach no argv and no file.
[ ! -e "$folder" ] || fail "launch $id is already on this host"
# Only mkdir is sure to fail if another login takes the name first.
mkdir -m 755 "$folder" || fail "cannot write to $root. Free some disk there"
exec 7<"$folder"
# Probes ignore the folder until it has a state, and by then it is locked.
flock 7 && (
  mkdir -m 700 "$folder/private" && umask "$log_umask" && : >"$folder/log" && umask 022 &&
    printf '%s\n' "$record" >"$folder/job.json" &&
    printf 'created %s\nruntime %s\n' "$(date +%s)" "$runtime" >"$folder/state"
) || { rm -rf "$folder"; fail "cannot write to $root. Free some disk there"; }
unset GPUFLEET_JOB # If a job launches this one, its teardown must not take the supervisor along.
printf '%s\n' "$supervisor" | setsid sh >>"$folder/log" 2>&1 3<&- 9<&- &
exec 7<&-
while supervised && [ -z "$(recorded supervisor)" ]; do sleep 0.05; done
