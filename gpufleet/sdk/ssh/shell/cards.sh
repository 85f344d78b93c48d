# The supervisor's part in choosing cards and keeping the job to them. It takes:
#   table      a line for each card: key, index, its name in *_VISIBLE_DEVICES, PCI addresses or -, its own flags
#   template   the words that pin a job, with @indices@, @visible@ and @port@ to fill in
#   cards      the keys of those that the job has, unless it is queued
#   busy_mib, first_port; and for a queued job, count, ahead (launch ids), memory_kib and record_head

# Sets index, visible, buses and own_flags.
look_up() {
  read -r _ index visible buses own_flags <<END
$(printf '%s\n' "$table" | grep -F -- "<$1>")
END
}

# Sets `pinning`. Jobs share the host's ports, and no two share a first card.
pin() {
  indices= all_visible= flags=
  for card in $cards; do
    look_up "$card"
    indices=$indices,$index all_visible=$all_visible,$visible flags="$flags $own_flags"
  done
  indices=${indices#,}
  first=${indices%%,*}
  pinning=$(printf '%s\n' "$template$flags" |
    sed "s/@indices@/$indices/g; s/@visible@/${all_visible#,}/g; s/@port@/$((first_port + ${first:-0}))/g")
}

ask_nvidia() {
  LC_ALL=C PATH=$PATH:$driver_tools timeout -s KILL 20 nvidia-smi -i "$index" "$1" \
    --format=csv,noheader,nounits 2>/dev/null 5<&- 7<&-
}

# Whether someone works on the card by hand.
is_taken() {
  look_up "$1"
  [ "$buses" != - ] || { ask_nvidia --query-compute-apps=pid | grep -q '^[0-9]'; return; }
  for bus in $(echo "$buses" | tr , ' '); do
    bytes=$(cat "/sys/bus/pci/devices/$bus/mem_info_vram_used" 2>/dev/null)
    [ "${bytes:-0}" -lt $((busy_mib * 1048576)) ] || return 0
  done
  return 1
}

# It was healthy when the job was queued, which may be days ago. An old driver knows only the first field.
is_faulty() {
  look_up "$1"
  [ "$buses" = - ] || return
  errors=--query-gpu=ecc.errors.uncorrected.volatile.total
  answer=$(ask_nvidia $errors,remapped_rows.failure,remapped_rows.pending,retired_pages.pending) ||
    answer=$(ask_nvidia $errors)
  case ", $answer" in *', '[1-9]* | *', Yes'* | *'device handle'* | *'GPU is lost'*) ;; *) false ;; esac
}

is_idle() {
  ! is_taken "$1" || return
  [ "$buses" = - ] || return 0
  answer=$(ask_nvidia --query-gpu=memory.used) || return
  case $answer in '[N/A]') ;; [0-9]*) [ "$answer" -lt "$busy_mib" ] ;; *) false ;; esac
}

# A container can outlive its supervisor, and one that this login cannot inspect may be running.
holds_cards() {
  supervised && return
  [ -n "$(recorded container)" ] && [ "$(recorded created)" -ge "$booted" ] || return
  case $(recorded boot) in '' | "$boot") ;; *) return 1 ;; esac
  read_runtime
  answer=$(timeout 3 $runtime container inspect --format '{{.State.Status}}' "gpufleet-${folder##*-}" 2>&1)
  case $answer in exited | stopped | dead | created) return 1 ;; *[Nn]'o such'*) [ ! -O "$folder" ] ;; esac
} 2>/dev/null 5<&- 7<&- 9<&-

# The records of the jobs that hold cards.
read_claims() (
  booted=$(sed -n 's/^btime //p' /proc/stat) boot=$(cat /proc/sys/kernel/random/boot_id)
  for folder in "$root"/gpufleet-job-*; do
    if is_folder && is_file job.json && is_file state; then printf '%s\0' "$folder/state"; fi
  done | xargs -0r grep -Ls '^exit ' | while read -r state; do
    folder=${state%/state}
    if ! grep -qs '"cards": \[\]}$' "$folder/job.json" && holds_cards; then head -c 262144 "$folder/job.json"; fi
  done
)

is_claimed() { case $claims in *"\"$1\""* | *'"cards": null'*) ;; *) false ;; esac; }

# Sets `cards`. The driver is asked before the host's lock is taken, since it can hang.
# A job that no other job's end would help gives up, or it would hold up the queue for ever.
choose_cards() {
  claims=$(read_claims) cards= lacking=$count healthy=0
  if [ "$(sed -n 's/^MemAvailable: *\([0-9]*\).*/\1/p' /proc/meminfo)" -lt "$memory_kib" ]; then
    [ -n "$claims" ] || give_up "too little memory is available, with no job left to wait for"
    return 1
  fi
  for card in $(printf '%s\n' "$table" | sed 's/^<//; s/>.*//'); do
    if [ "$lacking" -gt 0 ] && ! is_claimed "$card"; then
      ! is_faulty "$card" || continue
      if is_idle "$card"; then cards="$cards $card" lacking=$((lacking - 1)); fi
    fi
    healthy=$((healthy + 1))
  done
  [ "$healthy" -ge "$count" ] || give_up "a card broke while it waited, and too few are left"
  [ "$lacking" = 0 ]
}

claim_cards() (
  find_lock lock && exec 9<"$lock" && flock 9 || exit
  claims=$(read_claims) listed=
  for card in $cards; do
    ! is_claimed "$card" || exit
    listed="$listed, \"$card\""
  done
  umask 022
  printf '%s[%s]}\n' "$record_head" "${listed#, }" >"$held/job.new" && mv "$held/job.new" "$held/job.json" &&
    record "claimed $(date +%s)"
)

# Only a job with none ahead of it looks at the cards. The others sleep on a lock.
await_turn() {
  record "phase waiting for cards"
  for earlier in $ahead; do (flock -s 6 6<"$root/gpufleet-job-$earlier/queued/.") 2>/dev/null 5<&- 7<&-; done
  until choose_cards && claim_cards; do
    [ "$folder" -ef "$held" ] || exit
    sleep 2 5<&- 7<&-
  done
  flock -u 5
  exec 5<&-
}
