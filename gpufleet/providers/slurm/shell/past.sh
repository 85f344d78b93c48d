# Every run of a job with GPUs between `since` and `until`, which are in UTC. Takes mark and columns.
runs() {
  {
    sacct --allusers -X -D -n -P "--delimiter=$mark" "--starttime=$since" "--endtime=$until" "--format=$columns"
    echo "$mark$?"
  } | awk -v mark="$mark" 'index($0, mark) == 1 { exit substr($0, length(mark) + 1) + 0 } /gres\/gpu/'
}
ask past runs
:
