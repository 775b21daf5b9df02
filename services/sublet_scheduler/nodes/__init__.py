"""What the scheduler knows of nodes and sends to them, with no I/O and no clock."""
