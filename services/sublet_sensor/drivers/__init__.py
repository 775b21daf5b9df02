"""Reading GPUs, real or simulated."""
