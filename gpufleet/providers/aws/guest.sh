# The lease is a tag, which an instance can read without any role. Takes own_launch.
metadata=http://169.254.169.254/latest
ask() { curl -fsS -m 5 --noproxy '*' -H "X-aws-ec2-metadata-token: $token" "$@"; }
has_tag() { printf '%s\n' "$tags" | grep -qx "$1"; }

read_note() {
  token=$(curl -fsS -m 5 --noproxy '*' -X PUT -H 'X-aws-ec2-metadata-token-ttl-seconds: 60' "$metadata/api/token") &&
    machine=$(ask "$metadata/meta-data/instance-id") && tags=$(ask "$metadata/meta-data/tags/instance") || return
  launch=$own_launch note= reply=
  # A copy has the tags and the user data of its original.
  if has_tag gpufleet-timer; then
    original=$(ask "$metadata/meta-data/tags/instance/gpufleet-timer") || return
    [ "$original" = "$machine" ] || launch=
  fi
  has_tag gpufleet-lease || return 0
  # Once it belongs to a group or a cluster, gpufleet neither shows its lease nor lets anyone move it.
  ! has_tag '\(aws:\)\?\(eks\|autoscaling\|parallelcluster\):.*' || return 0
  reply=$(ask -i "$metadata/meta-data/tags/instance/gpufleet-lease") && note=$(printf '%s\n' "$reply" | tail -n 1)
}

# The instance was launched so that this terminates it.
end_machine() { poweroff; }
