"""Credentials, broker logins and tokens for the web page."""
