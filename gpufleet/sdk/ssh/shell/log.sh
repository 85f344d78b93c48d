# Prints an offset, then the log from there: from `offset`, or else its last `lines`.
# It follows for `seconds` at most, so that it ends even if nobody listens. Exit code 75: there may be more.
log=$folder/log
if ! is_folder || ! is_file log; then
  [ -n "$offset" ] || fail "the job's log is gone"
  section log
  exit
fi
[ -r "$log" ] ||
  fail "the job's log is private to the login $(stat -c %U "$folder"), who can set share_logs for later jobs"
if [ -z "$offset" ]; then
  offset=0
  if [ -n "$lines" ]; then
    size=$(stat -c %s "$log")
    offset=$((size - $(head -c "$size" "$log" | tail -n "$lines" | wc -c)))
  fi
fi
echo "$offset"
section log
stop=$(($(date +%s) + seconds))
while
  if [ "$seconds" -gt 0 ] && supervised && [ -z "$(recorded exit)" ]; then more=yes; else more=; fi
  size=$(stat -c %s "$log" 2>/dev/null) || exit 0
  if [ "$size" -gt "$offset" ]; then
    tail -c +$((offset + 1)) "$log" | head -c $((size - offset)) || exit
    offset=$size
  fi
  [ -n "$more" ]
do
  [ "$(date +%s)" -lt "$stop" ] || exit 75
  sleep 0.2
done
