"""Jobs' records and how they change, with no I/O and no clock."""
