"""One small network, spread over the ranks in each of the ways that torch offers."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import parallel


class Network(nn.Module):
    """Its sizes divide unevenly, its last layer has one row, and two weights are tied."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(37, 10)
        self.up, self.down = nn.Linear(10, 14), nn.Linear(14, 10)
        self.norm, self.drop = nn.BatchNorm1d(10), nn.Dropout(0.2)
        self.words, self.score = nn.Linear(10, 37, bias=False), nn.Linear(37, 1)
        self.words.weight = self.embed.weight

    def forward(self, tokens):
        hidden = self.down(self.up(self.embed(tokens)).relu())
        return self.score(self.words(self.drop(self.norm(hidden))))


def trainer(spread, seed=0):
    torch.manual_seed(seed)
    model = Network()
    size = dist.get_world_size() if dist.is_initialized() else 1
    if spread == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    elif spread == "fsdp":
        fully_shard(model, mesh=init_device_mesh("cpu", (size,)))
    elif spread != "plain":
        mesh = init_device_mesh("cpu", (size // 2, 2), mesh_dim_names=("outer", "inner"))
        if spread == "fsdp+tp":
            plan = {"up": parallel.ColwiseParallel(), "down": parallel.RowwiseParallel()}
            parallel.parallelize_module(model, mesh["inner"], plan)
        fully_shard(model, mesh=mesh["outer"] if spread == "fsdp+tp" else mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    rank = dist.get_rank() if dist.is_initialized() else 0
    torch.manual_seed(100 * seed + (rank // 2 if spread == "fsdp+tp" else rank))
    return {"model": model, "optimizer": optimizer, "schedule": schedule}


def take_step(state):
    model, optimizer, schedule = (state[name] for name in ("model", "optimizer", "schedule"))
    optimizer.zero_grad()
    model(torch.randint(37, (6,))).square().mean().backward()
    optimizer.step()
    schedule.step()


def shared_part(state):
    """What is the same however the network is spread."""
    return [list(state["model"].parameters()), state["optimizer"], state["schedule"]]
