"""Talking to a Kubernetes API server. Import the modules themselves: `kubeconfig` alone stays light.

kubeconfig  which server, and who we are
client      requests; `failures` holds what they raise
mirror      a collection, listed and then watched
"""
