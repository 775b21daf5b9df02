"""`sublet demo`: the whole loop on simulated GPUs, told as it happens."""
