"""The holder: the process that keeps an owner's program waiting in `cuInit`, and how it is set up."""
