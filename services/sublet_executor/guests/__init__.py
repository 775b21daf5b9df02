"""Starting, limiting and killing guests, from the executor's side."""
