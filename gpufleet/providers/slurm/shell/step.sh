# Runs the script `text` in a step with the options in "$@". Takes tty, and the folder and rank of a launched job.

leave_job
if [ -n "$folder" ]; then
  [ ! -e "$folder/pyxis" ] || set -- "$@" "--container-name=${folder##*/}"
  run='exec sh "$1/job" enter "$2" "$3"'
else
  run='exec sh -c "$3"'
fi
if [ -n "$tty" ]; then
  exec srun "$@" --pty sh -c "$run" step "$folder" "$rank" "$text"
fi
# Slurm holds back part of a line unless it is unbuffered, and then makes stdout a terminal. `cat` hides that.
piped="exec 4>&1; exit \$({ { ($run) 4>&- 5>&-; echo \$? >&5; } | cat >&4; } 5>&1)"
exec srun "$@" --unbuffered --quit-on-interrupt sh -c "$piped" step "$folder" "$rank" "$text"
