# What every script starts with. The connection has defined `section`, and moved stdin to descriptor 3.

# Shared by all users of a host. It outlasts a reboot, and is sticky, so nobody can remove another's files.
root=${GPUFLEET_HOST_FOLDER:-/var/tmp}
folder=$root/gpufleet-job-$id
driver_tools=/usr/lib/wsl/lib:/usr/sbin:/opt/rocm/bin # on WSL, on a Jetson, and AMD's

fail() { printf 'gpufleet: %s\n' "$1" >&2; exit 1; }

need() {
  for program do
    command -v "$program" >/dev/null || fail "$program is missing. Hosts need Linux with coreutils and util-linux"
  done
}

# Locks are folders, since every user can open a folder that another one made. Sets `lock`, whose last dot
# makes opening it fail, rather than wait, if someone has put a pipe there.
find_lock() {
  lock=$root/gpufleet-$1/.
  [ -d "$lock" ] || mkdir -m 755 "${lock%/.}" 2>/dev/null
  [ -r "$lock" ]
}

# Another login can take a name that is free, and fill it with links to files that only we may touch.
is_folder() { [ -d "$folder" ] && [ ! -L "$folder" ]; }
is_file() { [ -f "$folder/$1" ] && [ ! -L "$folder/$1" ]; }

# A job's `state` file is lines of "key value". The last line with a key wins.
recorded() { is_file state && sed -n "s/^$1 //p" "$folder/state" | tail -n 1; }

# A supervisor holds a lock on its folder for life: unlike a pid, that is right after a reboot, and for any user.
supervised() { ! flock -n -s 6; } 2>/dev/null 6<"$folder/."

# Any user can write a job folder, so only a known command is ever taken from one.
read_runtime() {
  runtime=$(recorded runtime)
  case $runtime in
    docker | podman) ;;
    'sudo -n -E docker') if [ -O "$folder" ]; then runtime='sudo -n docker'; else runtime=docker; fi ;;
    *) runtime= ;;
  esac
}

# Sets `parent`, `session` and `ticks` (its start, after boot) of a process that is alive.
read_process() {
  stat=
  # A process chooses its own name, line breaks included. The numbers come after it.
  { while read -r line; do stat=$line; done <"/proc/$1/stat"; } 2>/dev/null
  [ -n "$stat" ] || return
  set -- ${stat##*) }
  parent=$2 session=$4 ticks=${20}
  [ "$1" != Z ]
}
