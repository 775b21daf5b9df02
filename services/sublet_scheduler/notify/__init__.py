"""Telling users that their jobs have ended, by mail or by webhook."""
