# The first process of the worker's own network, mount and PID namespaces. When it ends, all of it does.
set -e
folder=$1 tools=$2 port=$3

for private in /run /var/log /var/lib; do mount -t tmpfs tmpfs $private; done
mount --make-rshared /
# The kubelet sets these at start; private copies keep the machine's own values as they are.
for tunable in vm/overcommit_memory vm/panic_on_oom kernel/panic kernel/panic_on_oops \
  kernel/keys/root_maxkeys kernel/keys/root_maxbytes; do
  copy=$(mktemp -p /run)
  cat /proc/sys/$tunable >"$copy"
  mount --bind "$copy" /proc/sys/$tunable
done

touch "$folder/worker-isolated"
until [ -e "$folder/worker-address" ]; do sleep 0.1; done
address=$(cat "$folder/worker-address")
ip address add "$address/24" dev eth0
ip link set eth0 up
ip link set lo up

socat "TCP-LISTEN:$port,bind=127.0.0.1,fork,reuseaddr" "UNIX:$folder/api.sock" &
containerd --config "$folder/containerd.toml" &
until ctr -n k8s.io images import "$folder/image.tar"; do sleep 0.2; done
"$tools/coredns" -conf "$folder/Corefile" &
"$tools/kubelet" --config "$folder/kubelet.json" --kubeconfig "$folder/kubeconfig" --root-dir "$folder/kubelet" \
  --cert-dir "$folder/kubelet-pki" --hostname-override worker --node-ip "$address"
