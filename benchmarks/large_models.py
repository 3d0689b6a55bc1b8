"""A worker: a large model with a clip and AdamW. Arguments: the model, how ranks average, and DDP's bucket size."""

import sys

import torch
from torch import nn

import hvdrl
from hvdrl.benchmarks.launches import own_device
from hvdrl.benchmarks.rounds import Stopwatch


def transformer() -> tuple[nn.Module, torch.Tensor]:
    layer = nn.TransformerEncoderLayer(512, nhead=8, dim_feedforward=2048, dropout=0.0, batch_first=True)
    return nn.TransformerEncoder(layer, 6, enable_nested_tensor=False), torch.randn(16, 32, 512)


def pixels() -> tuple[nn.Module, torch.Tensor]:
    """Four convolutions on stacked frames, as in DrQ. One matrix after them holds most of the weights."""
    layers: list[nn.Module] = [nn.Conv2d(9, 32, 3, stride=2), nn.ReLU()]
    for _ in range(3):
        layers += [nn.Conv2d(32, 32, 3), nn.ReLU()]
    layers += [nn.Flatten(), nn.Linear(32 * 35 * 35, 256), nn.LayerNorm(256), nn.Tanh()]
    layers += [nn.Linear(256, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 6)]
    return nn.Sequential(*layers), torch.randn(128, 9, 84, 84)


MODELS = {"transformer": transformer, "pixels": pixels}


def main(name: str, how: str, megabytes: str = "0") -> None:
    device = own_device(how)
    model, batch = MODELS[name]()
    model, batch = model.to(device), batch.to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    if how == "ddp":
        torch.distributed.init_process_group("gloo" if batch.is_cpu else "nccl")
        model = nn.parallel.DistributedDataParallel(
            model, gradient_as_bucket_view=True, bucket_cap_mb=int(megabytes)
        )
    stopwatch = Stopwatch(settling=1)
    while True:
        optimizer.zero_grad()
        output = model(batch)
        (output - torch.randn_like(output[0])).square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if not stopwatch.stepped():
            break
    if how == "ddp":
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    (hvdrl.distribute(main) if sys.argv[2] == "hvdrl" else main)(*sys.argv[1:])
