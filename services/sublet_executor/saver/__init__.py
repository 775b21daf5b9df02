"""The saver: a process that restores and saves one lease's kept folders, so that no bytes pass through the executor."""
