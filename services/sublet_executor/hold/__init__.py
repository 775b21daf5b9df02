"""The CUDA hold: the process that keeps an owner's program waiting in `cuInit`, and where its file is."""
