"""Starts and stops guests, on lease commands and owner signals. It has the last word on every grant."""
