# InfiniBand on CoreWeave.
fits:
  gpu_models: [H100, H200, B200]
  node_labels: {"ib.coreweave.cloud/*": "*"}
  node_resources: [rdma/ib]
pod_config:
  spec:
    containers:
      - resources:
          limits: {rdma/ib: 1}
        env:
          - {name: NCCL_IB_HCA, value: ibp}
          - {name: NCCL_SOCKET_IFNAME, value: eth0}
          - {name: UCX_TLS, value: tcp}
          - {name: UCX_NET_DEVICES, value: eth0}
