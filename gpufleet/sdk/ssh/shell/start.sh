# Creates the job's folder, which is its claim on its cards, and detaches its supervisor.
# Takes id, runtime, record, log_umask, ticket and supervisor. `printf` is built in, so secrets reach no argv and no file.
[ ! -e "$folder" ] || fail "launch $id is already on this host"
# Only mkdir is sure to fail if another login takes the name first.
mkdir -m 755 "$folder" || fail "cannot write to $root. Free some disk there"
exec 7<"$folder"
# Probes ignore the folder until it has a state, and by then it is locked.
flock 7 && (
  mkdir -m 700 "$folder/private" && umask "$log_umask" && : >"$folder/log" && umask 022 &&
    printf '%s\n' "$record" >"$folder/job.json" &&
    { [ -z "$ticket" ] || mkdir "$folder/queued"; } &&
    printf 'created %s\nboot %s\nruntime %s\n%s' "$(date +%s)" "$(cat /proc/sys/kernel/random/boot_id)" \
      "$runtime" "$ticket" >"$folder/state"
) || { rm -rf "$folder"; fail "cannot write to $root. Free some disk there"; }
# Later jobs wait for this lock, which ends with the job's wait, however that ends.
[ -z "$ticket" ] || { exec 5<"$folder/queued"; flock 5; }
unset GPUFLEET_JOB # If a job launches this one, its teardown must not take the supervisor along.
printf '%s\n' "$supervisor" | setsid sh >>"$folder/log" 2>&1 3<&- 9<&- &
exec 5<&- 7<&-
while supervised && [ -z "$(recorded supervisor)" ]; do sleep 0.05; done
