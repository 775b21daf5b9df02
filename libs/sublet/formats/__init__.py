"""File formats that people write."""
