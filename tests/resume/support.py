"""A loop with one of everything that a checkpoint holds, and ways to interrupt and launch it again."""

import copy
import json
import os
import random
import shutil
import signal

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import hvdrl
from hvdrl.host.placement import placement
from tests.support.models import bits
from tests.support.processes import ROOT, hvdrl_run, write_script


def train(steps=12, during=lambda step: None, width=4):
    """Returns the steps that it took, and all that it ends with."""
    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, width), nn.BatchNorm1d(width), nn.Dropout(), nn.Linear(width, 1))
    target, log_alpha = copy.deepcopy(model[0]).requires_grad_(False), torch.zeros(1, requires_grad=True)
    loader = DataLoader(torch.randn(28, 2), batch_size=2, shuffle=True, drop_last=True)
    optimizer = torch.optim.Adam([*model.parameters(), log_alpha], lr=0.1)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 9])
    batches, noise, seen, taken = hvdrl.cycle(loader), np.random.default_rng(0), [], []
    nets = {"model": model, "target": target, "log_alpha": log_alpha}
    hvdrl.forget(taken)
    for step in hvdrl.resumable(steps, nets=nets):
        batch = next(batches) + random.random() + np.random.rand() + noise.random()
        optimizer.zero_grad()
        (model(batch).square().mean() * log_alpha.exp()).backward()
        optimizer.step()
        scheduler.step()
        target.weight.lerp_(model[0].weight.detach(), 0.1)
        seen.append(batch.sum().item())
        taken.append(step)
        during(step)
    hvdrl.assert_in_sync()
    tensors = [*model.state_dict().values(), target.weight, log_alpha]
    return taken, {"tensors": list(map(bits, tensors)), "seen": seen}


def signal_last_rank(number=signal.SIGUSR1):
    if placement().rank == hvdrl.size() - 1:
        os.kill(os.getpid(), number)


def preempted(function, *args, **options):
    with pytest.raises(hvdrl.Preempted) as stop:
        hvdrl.distribute(function, **options)(*args)
    return stop.value


def moved(folder="first", to="second"):
    """A second loop in a process has checkpoints of its own. Under a new path it is the first again."""
    hvdrl.barrier()
    if hvdrl.is_main():
        shutil.move(folder, to)
    hvdrl.barrier()
    return to


def interrupted(function, stop_at, *args, every=10**6, batch="per_rank"):
    """The results of an unbroken job with no checkpoints, and of one that a signal ends and that then resumes."""
    whole = hvdrl.distribute(function, batch=batch)(None, *args)
    preempted(function, stop_at, *args, checkpoint_dir="first", checkpoint_every=every, batch=batch)
    return whole, hvdrl.distribute(function, checkpoint_dir=moved(), batch=batch)(None, *args)


def saved_steps(folder):
    return sorted(int(name.partition("step")[2]) for name in os.listdir(folder) if name.startswith("loop"))


def held_after_each_launch(launch, folder, script, counts):
    """The script is to leave a list of this rank's transitions in `held`. Returns all ranks', for each launch."""
    path = write_script(folder, f"{script}\nopen('held.json', 'w').write(json.dumps(hvdrl.gather(held)))")
    found = []
    for ranks in counts:
        ended = launch(
            *hvdrl_run(ranks), "--checkpoint-dir", "saved", path, env={"PYTHONPATH": str(ROOT)}, timeout=300
        )
        assert ended.code == 0, ended
        found.append(sorted(row for own in json.loads((folder / "held.json").read_text()) for row in own))
    return found
