"""Kills a random rank at a random moment, again and again: `make soak`.

After each kill the launch must end, leave no process, and keep every checkpoint whole. At the end the weights
must be those of a job that was never killed.
"""

import hashlib
import json
import os
import random
import tempfile
import time
from collections import Counter
from pathlib import Path

import click
from xxhash import xxh3_128

from tests.resume.support import saved_steps
from tests.support.processes import ROOT, Launch, hvdrl_run, write_script

SCRIPT = """
import os, pathlib, zlib, torch, hvdrl
torch.manual_seed(0)
model = torch.nn.Linear(700, 700)
optimizer = torch.optim.Adam(model.parameters())
pathlib.Path(f"{hvdrl.rank()}.pid").write_text(str(os.getpid()))
hvdrl.barrier()
pathlib.Path("started").touch()
for step in hvdrl.resumable(int(os.environ["STEPS"]), model=model, optimizer=optimizer):
    optimizer.zero_grad()
    model(torch.randn(8, 700)).square().mean().backward()
    optimizer.step()
print(zlib.crc32(model.weight.detach().numpy()))
"""
TIANSHOU = """
import os, pathlib, zlib, numpy as np, torch, hvdrl
from tianshou.trainer import OfflineTrainerParams
from tests.adapters.tianshou.recipes import RECIPES, recorded
np.random.seed(0), torch.manual_seed(0)
task, make = RECIPES["CQL"]
buffer, cql = recorded(task), make()
pathlib.Path(f"{hvdrl.rank()}.pid").write_text(str(os.getpid()))
hvdrl.barrier()
pathlib.Path("started").touch()
epochs = -(-int(os.environ["STEPS"]) // 7)
cql.run_training(OfflineTrainerParams(buffer=buffer, max_epochs=epochs, epoch_num_steps=7, batch_size=8, verbose=False))
print(zlib.crc32(torch.nn.utils.parameters_to_vector(cql.parameters()).detach().numpy()))
"""
ONLINE = """
import os, pathlib, zlib, torch, hvdrl
from stable_baselines3 import SAC
from stable_baselines3.common.env_util import make_vec_env
envs = make_vec_env("Hopper-v5", 2, seed=0)
model = SAC("MlpPolicy", envs, buffer_size=500, learning_starts=20, batch_size=8, seed=0)
pathlib.Path(f"{hvdrl.rank()}.pid").write_text(str(os.getpid()))
hvdrl.barrier()
pathlib.Path("started").touch()
model.learn(int(os.environ["STEPS"]))
print(zlib.crc32(model.policy.parameters_to_vector()), zlib.crc32(model.replay_buffer.observations))
"""
SCRIPTS = {"an own loop": SCRIPT, "Tianshou": TIANSHOU, "online SAC": ONLINE}


def whole_steps(saved):
    """Checks each file against its manifest, without hvdrl's own reader."""
    for path in saved.glob("loop*"):
        manifest = json.loads((path / "manifest.json").read_text())
        assert manifest["sha256"] | manifest["xxh128"] == {
            file.name: (xxh3_128 if file.suffix == ".pack" else hashlib.sha256)(file.read_bytes()).hexdigest()
            for file in path.iterdir()
            if file.name != "manifest.json"
        }
        assert sorted(manifest["sha256"]) == ["loop.json", "rank0.state", "rank1.state", "shared.json"]
    return saved_steps(saved)


def run(folder, kills, seed, source=SCRIPT):
    draw, counts, newest, saved = random.Random(seed), Counter(), 0, folder / "saved"
    saving, script = ["--checkpoint-dir", saved, "--checkpoint-every", "3"], write_script(folder, source)

    def start(via, flags, steps):
        (folder / "started").unlink(missing_ok=True)
        return Launch(
            [*hvdrl_run(2, via), "--no-tracking", *flags, script],
            folder,
            {"STEPS": str(steps), "PYTHONPATH": str(ROOT)},
        )

    for number in range(kills):
        job, rank = start(draw.choice(["mpi", "gloo"]), saving, 10**6), draw.randrange(2)
        job.wait_for(folder / "started")
        pid, deadline = int((folder / f"{rank}.pid").read_text()), time.monotonic() + 60
        while not saved_steps(saved):
            assert time.monotonic() < deadline, job.wait(1)
        time.sleep(draw.random())
        if number % 2 == 0:  # Rank 0 writes, so only its death cuts a write short.
            pid, rank = int((folder / "0.pid").read_text()), 0
            while not any(saved.glob(".partial-*")):
                assert time.monotonic() < deadline, job.wait(1)
        newest = max([newest, *saved_steps(saved)])
        os.kill(pid, 9)
        ended = job.wait(timeout=30)
        assert (ended.code != 0, ended.left, "damaged" in ended.err) == (True, [], False), ended
        assert max(whole_steps(saved), default=0) >= newest
        counts.update({f"of rank {rank}": 1, "in a write": int(any(saved.glob(".partial-*")))})
    steps = max(whole_steps(saved)) + 5
    resumed, unbroken = start("mpi", saving, steps).wait(), start("mpi", [], steps).wait(600)
    assert (resumed.code, "resumed" in resumed.err, resumed.out) == (0, True, unbroken.out), resumed
    return dict(counts, steps=steps)


@click.command()
@click.option("--kills", default=60)
@click.option("--seed", default=0)
def main(kills, seed):
    for name, source in SCRIPTS.items():
        with tempfile.TemporaryDirectory() as temporary:
            (folder := Path(temporary, "job")).mkdir()
            counts = run(folder, kills // len(SCRIPTS), seed, source)
            click.echo(f"{name}: {kills // len(SCRIPTS)} kills, and the weights of an unbroken job: {counts}")


if __name__ == "__main__":
    main()
