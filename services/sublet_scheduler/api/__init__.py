"""Answering users' and nodes' requests."""
