"""Notices of violations, by mail or webhook."""
