"""Runs on any host. It reports what each user uses, and applies the limits that the policy service asks for."""
