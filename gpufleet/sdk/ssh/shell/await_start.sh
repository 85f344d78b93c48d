# Keeps the lock while gpufleet chooses cards, then runs the script that it sends, if any.
section ready
start_script=$(timeout "$lock_seconds" cat <&3) || fail "the launch took too long to choose its cards"
eval "$start_script"
