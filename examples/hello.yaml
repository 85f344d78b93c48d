# The smallest task: one GPU of any of these models, wherever it is free or cheapest.
#   gpufleet launch examples/hello.yaml
name: hello

resources:
  accelerators: {L4, L40S, A100, H100}
  image_id: docker:nvidia/cuda:12.6.3-base-ubuntu24.04

run: nvidia-smi

config:
  gpufleet:
    lease: 30m
    down: true
