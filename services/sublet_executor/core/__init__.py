"""The executor's decisions, with no I/O and no clock."""
