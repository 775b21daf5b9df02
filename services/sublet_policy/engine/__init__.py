"""From usage and policies to violations and limits, with no I/O and no clock."""
