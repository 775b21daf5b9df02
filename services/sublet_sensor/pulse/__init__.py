"""The pulse's own process. Only it imports CuPy, because CUDA cannot survive a fork or be unloaded."""
