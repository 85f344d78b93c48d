# InfiniBand on Nebius. The nodes must belong to one GPU cluster.
fits:
  gpu_models: [H100, H200, B200]
  node_labels: {"nebius.com/*": "*"}
pod_config:
  spec:
    containers:
      - securityContext: {capabilities: {add: [IPC_LOCK]}}
        env:
          - {name: NCCL_IB_HCA, value: mlx5}
          - name: UCX_NET_DEVICES
            value: "mlx5_0:1,mlx5_1:1,mlx5_2:1,mlx5_3:1,mlx5_4:1,mlx5_5:1,mlx5_6:1,mlx5_7:1"
