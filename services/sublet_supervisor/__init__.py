"""Starts the broker and the services, and keeps them running."""
