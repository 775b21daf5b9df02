"""An admin's work on a fleet: making it, changing who is in it, moving it, and checking it."""
