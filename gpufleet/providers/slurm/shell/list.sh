# One round trip. Takes node_format, job_format and most_detailed, and with_site and with_ended.

controller() {
  if ask partitions scontrol -a -o show partition; then ask shown scontrol -o show partition
  else case $said in *ermission*) ;; *) return ;; esac; fi
  ask reservations scontrol -o show reservation
  # Jobs before nodes: one that starts in between then shows as cards in use, and not as a job without any.
  if ask jobs squeue -h -a -t all -O "$job_format" | awk -v most="$most_detailed" '{ print } END { exit (NR > most) }'
  then
    section allocations
    scontrol -d -o show job 2>/dev/null | grep -aoE '^ *JobId=[0-9]+| Nodes=[^ ]+ CPU_IDs=[^ ]* Mem=[^ ]* GRES=[^ ]*'
  fi
  ask nodes sinfo -h -a -N -O "$node_format"
  [ -z "$with_site" ] || ask config scontrol show config
  section now
  date +%s
}

login() {
  section login
  id -un; id -u; id -Gn; printf '%s\n' "$HOME"
  section runtimes
  ! timeout -k 1 "$accounts_seconds" srun --help 2>/dev/null | grep -q -e --container-image || echo pyxis
  for name in apptainer singularity; do ! command -v "$name" >/dev/null || echo "$name"; done
  section kept_memory # sinfo counts it as free.
  timeout -k 1 "$accounts_seconds" scontrol -a -o show node 2>/dev/null | grep -aF ' MemSpecLimit='
}

accounts() { _section=$1; shift; ask "$_section" timeout -k 1 "$accounts_seconds" sacctmgr -nP show "$@"; }
user() { accounts user user "$(id -un)" withassoc withcoord "format=$user_columns"; }
qos() { accounts qos qos "format=$qos_columns"; }
lineage() { accounts lineage assoc "user=$(id -un)" format=Account,Lineage; } # From 23.11.

# The database answers slowly, so it is asked while the controller is. `cat` keeps the replies apart.
side_by_side() {
  _first=$1; shift
  if [ $# = 0 ]; then "$_first"; else side_by_side "$@" | { "$_first" </dev/null; cat; }; fi
}

side_by_side controller ${with_site:+login user qos lineage} ${with_ended:+ended}
:
