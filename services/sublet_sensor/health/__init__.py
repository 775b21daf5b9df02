"""Decides which GPUs are fit to lend: passive checks, the verdict on a pulse, and quarantine."""
