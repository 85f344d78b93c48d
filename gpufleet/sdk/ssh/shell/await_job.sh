# Waits up to `seconds` for a job to start, and says how far it is.
stop=$(($(date +%s) + seconds))
begun() { [ -n "$(recorded started)" ] || [ "$(recorded phase)" = 'waiting for cards' ]; }
while ! begun && supervised && [ "$(date +%s)" -lt "$stop" ]; do sleep 0.1; done
[ -d "$folder" ] || fail "the job was torn down before it started"
supervised || [ -n "$(recorded started)" ] ||
  fail "the job could not start: $(recorded failure). $(grep -v '^gpufleet: ' "$folder/log" | tail -n 2 | tr '\n' ' ')"
if begun; then echo started; else recorded phase; fi
