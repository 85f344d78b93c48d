# Creates the job's folder, which is its claim on its cards, and detaches its supervisor.
# Takes id, runtime, record and supervisor. `printf` is built in, so secrets reach no argv and no file.
[ ! -e "$folder" ] || fail "launch $id is already on this host"
draft=$root/gpufleet-new-$id
abandon() { rm -rf "$draft"; fail "cannot write to $root. Free some disk there"; }
(
  umask 022
  mkdir "$draft" && mkdir -m 700 "$draft/private" && : >"$draft/log" &&
    printf '%s\n' "$record" >"$draft/job.json" &&
    printf 'created %s\nruntime %s\n' "$(date +%s)" "$runtime" >"$draft/state"
) || abandon
exec 7<"$draft"
flock 7 && mv "$draft" "$folder" || abandon
printf '%s\n' "$supervisor" | setsid sh >>"$folder/log" 2>&1 3<&- 9<&- &
exec 7<&-
while supervised && [ -z "$(recorded supervisor)" ]; do sleep 0.05; done
