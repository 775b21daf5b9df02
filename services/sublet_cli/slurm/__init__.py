"""What slurmd runs on a node: the prolog, the epilog and the health check."""
