# The fields that the first release honours or ignores.
name: finetune
num_nodes: 1
resources:
  infra: acme/moon-2
  instance_type: small
  cpus: 8+
  memory: 4x
  disk_size: 1TB
  image_id: docker:pytorch/pytorch:2.8.0
  ports: [8000, 9000-9001]
  labels: {team: vision, kueue.x-k8s.io/queue-name: research}
  priority_class: low
  use_spot: false
  network_tier: best
  max_hourly_cost: 9
  ordered:
    - accelerators: B200:8
    - accelerators: {L40S: 1}
  autostop: 10
  job_recovery: FAILOVER
  disk_tier: best
  priority: 5
workdir: "@HOME@/code"
file_mounts: {/data/train.py: "@HOME@/code/train.py"}
envs:
  EPOCHS: 0123
  RESUME: no
  SKYPILOT_DOCKER_SERVER: registry.invalid
  SKYPILOT_DOCKER_USERNAME: ada
  SKYPILOT_DOCKER_PASSWORD: not-a-real-password
secrets: {HF_TOKEN: null}
setup: pip install -r requirements.txt
run: |
  echo "$SKYPILOT_NODE_RANK"
  python train.py
service: {replicas: 2}
config:
  acme-cloud: {rack: r7}
  gpufleet: {lease: 4h, down: true, max_price: 8, tier: on-demand}
