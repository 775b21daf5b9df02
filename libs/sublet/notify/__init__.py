"""Sending mail and calling webhooks, for the policy service and the scheduler. These calls block."""
