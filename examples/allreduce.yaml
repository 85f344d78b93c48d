# Measure the bandwidth between two 8-GPU nodes of a Kubernetes cluster. From the repository's root:
#   gpufleet launch examples/allreduce.yaml
name: allreduce

resources:
  infra: k8s
  accelerators: H100:8
  network_tier: best
  image_id: docker:pytorch/pytorch:2.8.0-cuda12.8-cudnn9-runtime

num_nodes: 2

workdir: examples/allreduce

envs:
  MEBIBYTES: 1024

run: |
  torchrun \
    --nnodes "$SKYPILOT_NUM_NODES" \
    --node-rank "$SKYPILOT_NODE_RANK" \
    --nproc-per-node "$SKYPILOT_NUM_GPUS_PER_NODE" \
    --master-addr "$(echo "$SKYPILOT_NODE_IPS" | head -n1)" \
    allreduce.py

config:
  gpufleet:
    lease: 30m
