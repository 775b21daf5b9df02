"""Keeps the host's CPU, disks and memory for the owner. All that may block is done in threads."""
