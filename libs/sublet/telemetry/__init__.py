"""Logs, metrics and traces. None of them ever makes a service wait."""
