"""Runs on a Kubernetes node. It shows the GPUs' health on the Node, and claims GPUs for the node's pods."""
