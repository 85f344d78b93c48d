"""From Kubernetes nodes, and the pods on them, to counted cards."""
