"""Python calls on lent GPUs. The client assigns tasks to workers, which are ordinary jobs to the scheduler."""
