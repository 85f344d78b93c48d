# Serve a model for a working day, on an H100 if there is one. The API key comes from your shell.
#   export VLLM_API_KEY=$(openssl rand -hex 16)
#   gpufleet launch examples/serve.yaml --env MODEL=Qwen/Qwen2.5-7B-Instruct
name: serve

resources:
  ordered:
    - accelerators: H100:1
    - accelerators: A100-80GB:1
    - accelerators: L40S:1
  memory: 32+
  ports: 8000
  image_id: docker:vllm/vllm-openai:v0.10.2

envs:
  MODEL: Qwen/Qwen2.5-1.5B-Instruct

secrets:
  VLLM_API_KEY:  # a cloud may open the port to the internet

run: |
  vllm serve "$MODEL" --port 8000

config:
  gpufleet:
    lease: 8h
    max_price: 5.00
