# Elastic Fabric Adapter on EKS. The cluster needs the EFA device plugin, and the image aws-ofi-nccl.
fits:
  gpu_models: [H100, H200]
  node_resources: [vpc.amazonaws.com/efa]
whole_resources: [vpc.amazonaws.com/efa, hugepages-2Mi]
pod_config:
  spec:
    containers:
      - resources:
          # A p5.48xlarge's amounts, for a user who may not see the nodes.
          limits: {vpc.amazonaws.com/efa: 32, hugepages-2Mi: 5120Mi}
          requests: {memory: 8Gi}  # Kubernetes allows huge pages only beside a request for memory or CPU.
        env:
          - {name: FI_PROVIDER, value: efa}
          - {name: NCCL_BUFFSIZE, value: 8388608}
          - {name: NCCL_P2P_NET_CHUNKSIZE, value: 524288}
