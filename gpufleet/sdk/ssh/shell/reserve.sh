# Finds a container runtime among `runtimes`, if any are named, and takes the host's lock on descriptor 9.
need flock timeout setsid
works() {
  case $1 in
    docker) command -v docker && ! docker --version | grep -qi podman && timeout 10 docker version ;;
    podman) command -v podman ;;
    sudo) command -v docker && timeout 10 sudo -n docker version ;;
  esac >/dev/null 2>&1
}
runtime=
for candidate in $runtimes; do
  if works "$candidate"; then runtime=$candidate; break; fi
done
[ -n "$runtime" ] || [ -z "$runtimes" ] ||
  fail "the task names an image, but this login can use no container runtime (tried: $runtimes).\
 Install docker or podman, join the docker group, or launch without an image"
section runtime
echo "$runtime"

find_lock lock || fail "cannot open the folder $root/gpufleet-lock. Remove it, or make $root writable"
exec 9<"$lock"
flock -w "$lock_seconds" 9 || fail "another launch has held $root/gpufleet-lock for ${lock_seconds}s"
