"""Telling people of violations, by mail or webhook."""
