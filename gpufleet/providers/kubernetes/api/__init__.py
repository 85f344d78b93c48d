"""Talking to a Kubernetes API server. Import the modules themselves, so that `kubeconfig` stays light."""
