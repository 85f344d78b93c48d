# Every key of the first release. Only commands that ask no provider are run with it.
version: 1
providers:
  prod:
    type: kubernetes
    kubeconfig: kubeconfig
    context: prod
    namespace: ml
    namespaces: [ml, vision]
    rates: {H100: $2.10}
    owner_labels: owner
    dns_zone: cluster.local
    prometheus_url: http://prometheus.invalid:9090
    pod_config: {spec: {hostIPC: true}}
    enforced_pod_config: {metadata: {labels: {team: ml}}}
    network: eks-efa
    default_image: python:3.12
  runpod:
    type: runpod
    api_key_env: TEAM_RUNPOD_KEY
    base_url: https://runpod.invalid/v2
    requests_per_second: 2
    default_image: runpod/base
    disk_gb: 100
    volume_gb: 40
    volume_path: /data
    ssh_user: root
    ssh_key: ~/.ssh/runpod
  lambda:
    type: lambda
    api_key_file: ~/keys/lambda
    base_url: https://lambda.invalid/api/v1
    requests_per_second: 0.5
    ssh_key: ~/.ssh/lambda
    ssh_user: ubuntu
    ssh_port: 2222
  fluidstack:
    type: fluidstack
    api_key_env: TEAM_FLUIDSTACK_KEY
    base_url: https://fluidstack.invalid
    requests_per_second: 1
    ssh_key: ~/.ssh/fluidstack
  lab:
    type: ssh
    hosts: [gpu-01.invalid, "gpu-[02-08].invalid"]
    ssh_config: ssh_config
    rates: {A100: 1}
    runtime: podman
    share_logs: yes
policy:
  allowed_gpus: [H100, A100-80GB]
  allowed_providers: [prod, runpod]
  max_price: 40
  max_gpus: 16
  require_lease: true
  default_lease: 8h
  max_lease: 7d
  default_queue: research
  default_priority_class: low
  allowed_priority_classes: [low, high]
  hooks: [projects]
price_files: [prices.csv]
idle: {load_percent: 10, after: 30m}
budget: {per_hour: 100, per_day: 2000, per_month: 50000}
theme: light
keys: {teardown: delete}
