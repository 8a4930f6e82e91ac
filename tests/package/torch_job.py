"""Two ranks of DDP. torch must find the backend without an import of closeranks."""

import torch
import torch.distributed as dist

dist.init_process_group("closeranks")
layer = torch.nn.Linear(2, 1, bias=False)
model = torch.nn.parallel.DistributedDataParallel(layer)
model(torch.tensor([1.0, 10.0]) * (dist.get_rank() + 1)).sum().backward()
assert layer.weight.grad.tolist() == [[1.5, 15.0]], layer.weight.grad
dist.destroy_process_group()
