# Cards, processes and jobs in one round trip. Takes smi_seconds, card_fields, health_fields and process_fields.
# During a launch descriptor 9 is the host's lock, which nothing that may linger must inherit.
need flock timeout
PATH=$PATH:$driver_tools

smi() { limited nvidia-smi "$@"; }

# One lost card can fail a query for all of them, while the others still answer one by one.
query() {
  reply=$(smi "$@"); status=$?
  printf '%s\nexit %s\n' "$reply" "$status"
  case $reply in *'device handle'*) ;; *) return ;; esac
  for index in 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15; do
    smi -i "$index" "$@" && echo "answered $index"
  done
}

# A field that this driver does not know fails the whole query.
query_health() {
  while
    answer=$(query --query-gpu="$health_fields" --format=csv,noheader,nounits)
    unknown=${answer#*'Field "'}; unknown=${unknown%%'" is not a valid'*}
    case $health_fields, in *",$unknown,"*) ;; *) false ;; esac
  do
    health_fields=$health_fields,
    health_fields=${health_fields%%",$unknown,"*},${health_fields#*",$unknown,"}
    health_fields=${health_fields%,}
  done
  printf '%s\n%s\n' "$health_fields" "$answer"
}

query_driver() {
  section cards; query --query-gpu="$card_fields" --format=csv,noheader,nounits
  section apps; query --query-compute-apps="$process_fields" --format=csv,noheader,nounits
  section health; query_health
  case $health_fields in *remapped_rows*) ;; *)
    section remapped
    smi --query-remapped-rows=gpu_uuid,remapped_rows.pending,remapped_rows.failure --format=csv,noheader
  esac
  case $answer in *Enabled*) section slices; smi -L ;; esac
  section minors; grep -hs -e '^GPU UUID:' -e '^Device Minor:' /proc/driver/nvidia/gpus/*/information
  if [ -e /dev/kfd ] || ! command -v nvidia-smi >/dev/null; then query_amd; fi
}

limited() { LC_ALL=C timeout -s KILL $((smi_seconds * 2)) "$@" 2>&1; }

# An option that this version does not know fails the whole call, and without options it prints everything.
query_amd() {
  listed=
  if command -v amd-smi >/dev/null; then
    section 'amd list'
    if limited amd-smi list --json; then
      listed=yes
      section 'amd static'
      limited amd-smi static --asic --vram --bus --driver --json || limited amd-smi static --json
      section 'amd metric'
      limited amd-smi metric --usage --mem-usage --power --temperature --ecc --json || limited amd-smi metric --json
      section 'amd process'; limited amd-smi process --json
    fi
  fi
  if [ -z "$listed" ] && command -v rocm-smi >/dev/null; then
    section rocm
    limited rocm-smi --showuse --showmeminfo vram --showproductname --showbus --showpids --showtemp --showpower \
      --showdriverversion --json
    section 'rocm pids'; limited rocm-smi --showpidgpus
  fi
  section kfd
  grep -HsE '^(simd_count|location_id|domain|drm_render_minor) ' /sys/class/kfd/kfd/topology/nodes/*/properties
}

# A stuck nvidia-smi cannot be killed, so it is left behind rather than waited for. It has inherited
# descriptor 8: locking that keeps every later probe from starting another, for as long as it lives.
probe_driver() {
  if find_lock stuck; then
    exec 8<"$lock"
    flock -w 1 -s 8 || { section stuck; return; }
    flock -u 8
  fi
  { (exec 2>&1 3<&- 9<&-; query_driver) & } | timeout "$smi_seconds" cat || {
    flock -w 1 8 2>/dev/null
    section stuck
  }
}

report_process() {
  read_process "$1" || return
  started=$ticks lineage=$1
  while [ "$parent" -gt 1 ] && lineage=$lineage,$parent && read_process "$parent"; do :; done
  groups=$(cat "/proc/$1/cgroup")
  container=$(printf '%s\n' "$groups" | grep -o '[0-9a-f]\{64\}' | tail -n 1)
  case $groups in *libpod*) in_podman=podman ;; *docker*) in_docker=docker ;; esac
  echo "$lineage $started ${container:--} $(stat -c %U "/proc/$1")"
}

report_job() {
  id=${folder#"$root"/gpufleet-job-}
  case $id in *[!0-9a-f]*) return ;; esac
  is_folder && is_file job.json && is_file state || return
  section "job $id"
  # The lock is tested first: once it is free, the state is final.
  if supervised; then alive=yes; else alive=no; fi
  head -q -c 262144 "$folder/job.json" "$folder/state"
  printf '\nsupervised %s\n' "$alive"
  stat -c 'login %u %U' "$folder"
  [ "$alive" = no ] && ! grep -q '^exit ' "$folder/state" || return
  # A container can outlive its supervisor.
  read_runtime
  [ -n "$runtime" ] && timeout 3 $runtime container inspect "gpufleet-$id" \
    --format 'inspected {{.State.Status}} {{.State.ExitCode}} {{.State.OOMKilled}}' 2>&1
}

section host
echo "uid $(id -u)"
echo "cpus $(nproc)"
echo "ticks $(getconf CLK_TCK 2>/dev/null)"
grep -h -e '^btime ' -e '^MemTotal:' -e '^MemAvailable:' /proc/stat /proc/meminfo
echo "boot_id $(cat /proc/sys/kernel/random/boot_id 2>/dev/null)"
echo "system_uuid $(cat /sys/class/dmi/id/product_uuid 2>/dev/null)"
echo "machine_id $(cat /etc/machine-id 2>/dev/null)"
echo "logins $(grep -lzsE '^sshd(-session)?: [^ ]+@pts|^([^ ]*/)?(sftp-server|scp|rsync)$' /proc/[0-9]*/cmdline | wc -l)"
[ ! -e /run/gpufleet/timer ] || echo "timer $(find /run/gpufleet/timer -mmin -2)"
[ ! -e /dev/kfd ] || stat -c 'kfd_group %g' /dev/kfd
driver=$(probe_driver)
printf '%s\n' "$driver"
section devices
for device in /dev/nvidiactl /dev/nvidia-uvm /dev/nvidia-uvm-tools; do [ ! -e "$device" ] || echo "$device"; done
section processes
in_docker= in_podman=
for pid in $(printf '%s\n' "$driver" | grep -oE '^GPU-[^,]*, *[0-9]+,|"pid": *"?[0-9]+|"PID[0-9]+' |
  sed 's/,$//; s/.*[^0-9]//' | sort -u); do
  report_process "$pid" 2>/dev/null
done
section containers
for engine in $in_docker $in_podman; do
  timeout 3 "$engine" ps --no-trunc --format '{{.ID}} {{.Names}} {{.Image}}' 2>/dev/null 9<&-
done
for folder in "$root"/gpufleet-job-*; do report_job 2>/dev/null 9<&-; done
section end
