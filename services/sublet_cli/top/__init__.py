"""`sublet top`."""
