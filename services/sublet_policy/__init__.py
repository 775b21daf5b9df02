"""The policy service: turns usage into violations, limits and mail."""
