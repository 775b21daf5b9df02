"""Which GPUs are fit to lend: the passive checks, the verdict on a pulse, and quarantine."""
