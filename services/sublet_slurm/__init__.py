"""What slurmd runs: the prolog, the epilog and the health check."""
