"""The pulse's own process. Only it ever imports CuPy: CUDA does not survive a fork, and cannot be let go."""
