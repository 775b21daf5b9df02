"""`sublet selftest`: proving, on one idle GPU, that an unchanged owner gets it back empty."""
