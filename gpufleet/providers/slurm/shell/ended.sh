# The user's jobs that have ended. Takes mark, root, days, and job or job_name to find only those.

accounts_of_jobs() {
  columns=JobID,User,Account,QOS,Partition,State,NodeList,NNodes,AllocTRES,ReqTRES,Submit,Start,End,Timelimit
  columns=$columns,ExitCode,WorkDir,JobName
  release=$(sinfo -V | sed -n 's/^[^ ]* \([0-9]*\)\.\([0-9]*\).*/\1\2/p')
  [ "${release:-0}" -lt 2108 ] || columns=$columns,SubmitLine
  [ "${release:-0}" -lt 2405 ] || columns=$columns,StdOut,StdErr
  if [ -n "$job" ]; then set -- "--jobs=$job"; else
    set -- "--starttime=now-${days}days" --endtime=now --state=BF,CA,CD,DL,F,NF,OOM,PR,TO
    [ -z "$job_name" ] || set -- "$@" "--name=$job_name"
  fi
  timeout -k 1 "$accounts_seconds" sacct -X -P "--delimiter=$mark" "--user=$(id -un)" "$@" "--format=$columns,JobIDRaw"
}

# What launched jobs have noted as they ended.
notes_of_jobs() {
  timeout "$accounts_seconds" find "$(expand "$root")/" -mindepth 3 -maxdepth 3 -name ended -mtime "-$days" \
    -exec grep -H '' {} + 2>/dev/null
}

ended() {
  ask ended accounts_of_jobs || { section notes; notes_of_jobs; }
}
