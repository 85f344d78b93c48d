# Keeps the lock while gpufleet picks cards, then runs the script that it sends, if any.
section ready
orders=$(timeout "$lock_seconds" cat <&3) || fail "the launch took too long to choose its cards"
eval "$orders"
