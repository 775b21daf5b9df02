"""A lease's folders, and the executor's side of saving them."""
