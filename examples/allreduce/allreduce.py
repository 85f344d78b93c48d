"""Time an all-reduce over every GPU of the job."""

import os
import time

import torch
import torch.distributed as dist

ROUNDS = 20

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
tensor = torch.zeros(int(os.environ["MEBIBYTES"]) * 2**20 // 4, dtype=torch.float32, device="cuda")

dist.all_reduce(tensor)  # The first one also opens the connections.
torch.cuda.synchronize()
start = time.perf_counter()
for _ in range(ROUNDS):
    dist.all_reduce(tensor)
torch.cuda.synchronize()
seconds = (time.perf_counter() - start) / ROUNDS

if dist.get_rank() == 0:
    print(f"{dist.get_world_size()} GPUs: {tensor.nbytes / seconds / 1e9:.1f} GB/s")
dist.destroy_process_group()
