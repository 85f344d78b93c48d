# Sets the time limit of `job` so that it ends in `seconds`, by the cluster's own clock. Without, it has none.
limit() {
  minutes=UNLIMITED
  if [ -n "$seconds" ]; then
    state=$(squeue -h -t all -j "$job" -o '%T %M') || return
    # Its run time so far, as [D-][H:]M:S, leaves out any time that it was suspended.
    used=$(echo "$state" | awk -F '[-: ]' 'NR == 1 && $1 != "PENDING" {
      print $NF + 60 * $(NF - 1) + (NF > 3) * 3600 * $(NF - 2) + (NF > 4) * 86400 * $2 }')
    minutes=$(((${used:-0} + seconds + 59) / 60))
  fi
  scontrol update "JobId=$job" "TimeLimit=$minutes"
}
ask answer limit
:
