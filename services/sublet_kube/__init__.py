"""On a Kubernetes node: mirrors its GPUs' health to the Node, and turns its GPU pods into a claim."""
