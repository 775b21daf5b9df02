"""A lease's folders, and its checkpoints."""
