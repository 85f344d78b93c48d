name: finetune
resources:
  infra: acme/moon-2
  instance_type: small
  cpus: 8+
  memory: 32+
  disk_size: 1024
  image_id: docker:registry.invalid/pytorch/pytorch:2.8.0
  ports:
  - 8000
  - 9000
  - 9001
  network_tier: best
  labels:
    team: vision
    kueue.x-k8s.io/queue-name: research
    kueue.x-k8s.io/priority-class: low
  ordered:
  - accelerators: B200:8
  - accelerators: L40S:1
workdir: @HOME@/code
file_mounts:
  /data/train.py: @HOME@/code/train.py
envs:
  EPOCHS: '0123'
  RESUME: 'no'
  SKYPILOT_DOCKER_SERVER: registry.invalid
  SKYPILOT_DOCKER_USERNAME: ada
secrets:
  HF_TOKEN: null
  SKYPILOT_DOCKER_PASSWORD: null
setup: pip install -r requirements.txt
run: |
  echo "$SKYPILOT_NODE_RANK"
  python train.py
config:
  acme-cloud:
    rack: r7
  gpufleet:
    lease: 4h
    down: true
    max_price: 8.0
    tier: on-demand
