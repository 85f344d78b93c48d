# Ends this machine once the lease that is written on it has ended. Takes grace, and two functions:
# `read_note` sets machine, launch, note and reply (with its headers), or fails; `end_machine` ends it.
set -f
beat=/run/gpufleet/timer
mkdir -p "${beat%/*}"

has_ended() {
  set -- $note
  case "$2 $3" in "for=$machine v=1" | "for=${launch:-$machine} v=1") ;; *) return 1 ;; esac
  case $1 in until=????-??-??T??:??:??Z) ;; *) return 1 ;; esac
  ends=$(date -d "${1#until=}" +%s) && [ "$now" -ge $((ends + grace)) ]
}

# Nothing is kept from one round to the next. The time is the vendor's, since this machine's may be wrong.
while :; do
  if read_note && said=$(printf '%s\n' "$reply" | tr -d '\r' | sed -n 's/^[Dd]ate: //p' | tail -n 1) &&
    now=$(date -d "${said:-now}" +%s) && { ! has_ended || end_machine; }
  then touch "$beat"; fi
  sleep 15
done
