# Runs on the bastion for as long as a machine is connected. Takes name, host_keys (best first), token and
# silence_seconds, and then one heartbeat a line on descriptor 3. Exit code 77: trying again will not help.
root=${GPUFLEET_HOST_FOLDER:-/var/tmp}
folder=$root/gpufleet-machine-$name
refuse() { printf 'gpufleet: %s\n' "$1" >&2; exit 77; }
umask 022

# The parent is sticky, so the name stays with the login that made the folder.
mkdir "$folder" 2>/dev/null || [ -e "$folder" ] || [ -L "$folder" ] || { echo "gpufleet: cannot write to $root" >&2; exit 1; }
[ -d "$folder" ] && [ ! -L "$folder" ] && [ -O "$folder" ] && cd "$folder" ||
  refuse "the name $name belongs to the login $(stat -c %U "$folder"). Choose another with --name"
if [ -s known_hosts ]; then
  printf '%s\n' "$host_keys" | grep -qxF "$(cut -d ' ' -f 2- known_hosts)" ||
    refuse "the name $name is bound to another host key. Choose another with --name, or run \`gpufleet forget $name\` there"
else
  printf 'gpufleet-joined-%s %s\n' "$name" "$(printf '%s\n' "$host_keys" | head -n 1)" >known_hosts || exit
fi

# A connection that was cut off lingers here, with its socket.
echo "$token" >connection || exit
rm -f sshd
echo "$folder/sshd"
section registered
while timeout "$silence_seconds" head -n 1 <&3 >"heartbeat.$token" 2>/dev/null || [ ! -d "$folder" ]; do
  [ -e known_hosts ] || refuse "$name was removed"
  # A line that was cut short has no end.
  [ "$(wc -l <"heartbeat.$token")" = 1 ] || break
  [ "$(cat connection)" = "$token" ] || { rm -f "heartbeat.$token"; refuse "another \`gpufleet join\` has taken over $name"; }
  touch -c known_hosts connection sshd # or a sweep of old files would take them
  chmod 666 sshd && mv "heartbeat.$token" heartbeat || break
  section heard
done
rm -f "heartbeat.$token"
exit 1
