"""One module for each group of commands. Commands produce data, and `render` shows it."""
