"""Watches the fleet, owns the job queue, and places jobs."""
