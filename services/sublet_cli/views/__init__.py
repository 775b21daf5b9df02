"""Views that are drawn to fit the terminal."""
