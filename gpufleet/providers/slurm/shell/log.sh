# Prints an offset, then `log` from there: from `offset`, or else its last `lines`. It follows for `seconds`, or
# until the file `ended` appears. Exit code 75: there may be more. 66: there is no such file.
fail() { printf 'gpufleet: %s\n' "$1" >&2; exit 1; }
stop=$(($(date +%s) + seconds))
has_ended() { [ -n "$ended" ] && [ -e "$ended" ]; }

# Old accounts do not say where a log is, but its name mostly has the job's id.
if [ ! -e "$log" ] && [ -n "$search" ]; then
  found=$(timeout 10 find "$folder/" -maxdepth 3 -type f -newermt "@$((started - 1))" \
    \( -name '*.out' -o -name '*.log' -o -name '*.txt' -o -name '*.o[0-9]*' \) 2>/dev/null |
    grep -E "/([^/]*[^0-9/])?0*$search([^0-9/][^/]*)?\$" | head -n 1)
  log=${found:-$log}
fi
until [ -e "$log" ]; do
  ! has_ended || break
  [ "$(date +%s)" -lt "$stop" ] || exit 66
  sleep 0.3
done
[ -e "$log" ] || { section log; exit; }
[ -f "$log" ] || fail "the job's output goes to $log, which keeps nothing"
[ -r "$log" ] || fail "you may not read $log"

# Opening a file makes NFS look at its size again, which stat does not.
size=$(wc -c <"$log")
if [ -z "$offset" ] || [ "$offset" -gt "$size" ]; then # A requeued job starts its log anew.
  offset=0
  [ -z "$lines" ] || offset=$((size - $(tail -n "$lines" "$log" | wc -c)))
  [ "$offset" -ge 0 ] || offset=0
fi
echo "$offset"
section log
while
  if has_ended; then status=0; else status=75; fi
  size=$(wc -c <"$log") || exit 75
  if [ "$size" -gt "$offset" ]; then
    tail -c +$((offset + 1)) "$log" | head -c $((size - offset)) || exit
    offset=$size
  fi
  [ "$status" != 0 ] && [ "$(date +%s)" -lt "$stop" ]
do
  sleep 0.3
done
exit "$status"
