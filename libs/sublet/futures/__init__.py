"""Python calls on lent GPUs. The client hands out the tasks, and to the scheduler a worker is an ordinary job."""
