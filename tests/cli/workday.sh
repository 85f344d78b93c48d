# A researcher's day as one script. Takes two free ports, and then the flags that a launch needs.
set -eux
port=$1 local_port=$2; shift 2
until_true() { tries=0; until "$@"; do [ $((tries += 1)) -lt 300 ]; sleep 0.3; done; }
exits_with() { expected=$1 code=0; shift; "$@" || code=$?; [ $code = "$expected" ]; }
has_log() { gpufleet logs "$1" | grep 'last words'; }

mkdir project; cd project
echo '{workdir: ., setup: echo once >>setups, run: sh train.sh}' >task.yaml
echo 'echo first' >train.sh
gpufleet launch task.yaml --dev --name box "$@" --yes
[ "$(gpufleet exec box task.yaml)" = first ]
echo 'cat setups; head -c 3000000 /dev/urandom >model.bin; sha256sum <model.bin >index.html' >train.sh
[ "$(gpufleet exec box task.yaml)" = once ]

gpufleet exec box --detach -- busybox httpd -f -p "127.0.0.1:$port"
gpufleet forward box "$local_port:$port" &
forward=$!
trap 'kill $forward' EXIT
until_true curl -fsS -o ../page "http://127.0.0.1:$local_port/"
gpufleet cp box:model.bin ../model.bin
[ "$(sha256sum <../model.bin)" = "$(cat ../page)" ]
kill $forward; trap - EXIT
gpufleet down box --yes

gpufleet launch --name prepare "$@" --yes -- sh -c 'echo prepared'
gpufleet wait prepare
gpufleet down prepare --yes
gpufleet launch --name train --lease 1h "$@" --yes -- sh -c 'echo last words; exit 7'
exits_with 7 gpufleet wait train

if gpufleet lease train 1s --yes; then
  is_reaped() { gpufleet reap && ! gpufleet describe train; }
  until_true is_reaped
elif gpufleet describe train | grep -q 'Time limit'; then
  # On Slurm the lease is the time limit, in minutes, and the log is a file that stays.
  gpufleet down train --yes
else
  # On Kubernetes the lease is the Job's deadline, which removes only pods that still run.
  gpufleet down train --yes
  gpufleet launch --name slow --lease 1h "$@" --yes -- sh -c 'trap exit TERM; echo last words; sleep 3600 & wait'
  until_true has_log slow
  gpufleet lease slow 8s --yes
  exits_with 1 gpufleet wait slow
  has_no_pods() { gpufleet logs slow 2>&1 | grep 'saved log'; }
  until_true has_no_pods
  has_log slow
fi
has_log train
exits_with 7 gpufleet wait train
