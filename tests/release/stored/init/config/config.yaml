# gpufleet's config. It holds no keys: they are read from where they were found.
# Remove the `# ` before a line to use it, and check the result with `gpufleet doctor`.
version: 1

## With this key, exactly these providers are used; without it, they are discovered at each run.
providers:
  ## Settings of fluidstack: api_key_env, api_key_file, base_url, requests_per_second, ssh_key.
  fluidstack:
    type: fluidstack

  ## Settings of kubernetes: kubeconfig, context, namespace, namespaces, rates, owner_labels, dns_zone,
  ## prometheus_url, pod_config, enforced_pod_config, network, default_image.
  prod:
    type: kubernetes
    context: prod

  ## Settings of lambda: api_key_env, api_key_file, base_url, requests_per_second, ssh_key, ssh_user,
  ## ssh_port.
  lambda:
    type: lambda

  ## Settings of runpod: api_key_env, api_key_file, base_url, requests_per_second, default_image, disk_gb,
  ## volume_gb, volume_path, ssh_user, ssh_key.
  runpod:
    type: runpod

#   staging:
#     type: kubernetes
#     context: staging

  ## Settings of ssh: hosts, ssh_config, rates, runtime, share_logs.
#   lab:
#     type: ssh
#     hosts:
#     - gpu-01.invalid


## Rules for launches.
# policy:
#   max_price: 40.00  # USD per hour, for one launch
#   default_lease: 8h

## When a held GPU counts as idle, and what spending is a problem.
# idle: {load_percent: 5, after: 1h}
# budget: {per_day: 2500}
