"""Commands that start without loading the argument parser."""
