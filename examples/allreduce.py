"""Plain `torch.distributed`: sublet run --ranks 4 --gpus-per-rank 1 -- python examples/allreduce.py"""

import torch
import torch.distributed as dist

on_gpu = torch.cuda.is_available()
dist.init_process_group("nccl" if on_gpu else "gloo")
total = torch.tensor([dist.get_rank() + 1], device="cuda" if on_gpu else "cpu")
dist.all_reduce(total)
print(f"rank {dist.get_rank()} of {dist.get_world_size()}: the sum is {total.item()}\n", end="")
dist.destroy_process_group()
