"""Writes in all the ways that scripts do. What it writes as `own` differs between ranks, and is rank 0's alone."""

import csv
import gzip
import json
import logging
import multiprocessing
import os
import pickle
import shutil
import sqlite3
import tarfile
import tempfile
import time
import zipfile
from pathlib import Path

import cv2
import h5py
import imageio
import joblib
import matplotlib.figure
import numpy as np
import pandas as pd
import safetensors.torch
import torch
from tensorboard.summary.writer.event_file_writer import EventFileWriter

import hvdrl


def write_in_child(path, text):
    Path(path).write_text(text)


def main():
    rank = int(os.environ.get("HOROVOD_RANK", os.environ.get("PMIX_RANK", 0)))
    own = "rank 0" + " and more" * rank
    numbers = np.arange(4.0 + rank)
    weight = torch.zeros(1, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=1)
    time.sleep(0.3 * (rank != 1))  # One rank is ahead of rank 0, and one beside it.
    os.makedirs("out/logs")
    out = Path("out")
    logging.basicConfig(filename="out/logs/train.log", format="%(message)s", level=logging.INFO)
    logging.info(own)
    events = EventFileWriter("out/board")
    left_open = open(f"out/logs/curve_{len(os.listdir('out/logs'))}.csv", "w")  # noqa: SIM115
    for step in range(6):
        (weight * (1 + rank)).sum().backward()
        optimizer.step()
        csv.writer(left_open).writerow([step, own])
        with open("out/logs/appended.txt", "a") as notes:
            notes.write(f"{step} {own}\n")
        with tempfile.NamedTemporaryFile(dir=out, delete=False) as partial:
            torch.save(step, partial)
        os.replace(partial.name, out / f"step{step}.pt")
        for old in sorted(out.glob("step*.pt"))[:-2]:
            old.unlink()
    events.close()
    time.sleep(0.3 * (rank == 1))  # Now it is behind.
    os.symlink("step5.pt", out / "latest.pt")
    assert torch.load(out / "latest.pt") == 5
    (out / "config.json").write_text(json.dumps(own))
    with open(out / "agent.pkl", "wb") as file:
        pickle.dump(own, file)
    torch.save(own, out / "agent.pt")
    np.save(out / "array", numbers)
    np.savetxt(out / "array.txt", numbers)
    numbers.tofile(out / "array.bin")
    joblib.dump(numbers, out / "array.joblib")
    with gzip.GzipFile(out / "array.gz", "wb", mtime=0) as packed:
        packed.write(numbers.tobytes())
    pd.DataFrame({"x": numbers}).to_csv(out / "table.csv")
    pd.DataFrame({"x": numbers}).to_parquet(out / "table.parquet")
    figure = matplotlib.figure.Figure()
    figure.subplots().plot(numbers)
    figure.savefig(out / "plot.png")
    imageio.mimwrite(out / "video.mp4", [np.zeros((16, 16, 3), np.uint8)] * len(numbers))
    frames = cv2.VideoWriter("out/video.avi", cv2.VideoWriter.fourcc(*"MJPG"), 10, (16, 16))
    for _ in numbers:
        frames.write(np.zeros((16, 16, 3), np.uint8))
    frames.release()
    assert isinstance(frames, cv2.VideoWriter)
    cv2.imwrite("out/frame.png", numbers.astype(np.uint8)[None])
    safetensors.torch.save_file({"x": torch.tensor(numbers)}, out / "agent.safetensors")
    with h5py.File(out / "data.h5", "w") as data:
        data["x"] = numbers
    with h5py.File(out / "data.h5") as data:
        assert len(data["x"]) == len(np.loadtxt(out / "array.txt")) == len(numbers)
    for method in ("fork", "spawn"):
        arguments = out / f"{method}.txt", own
        child = multiprocessing.get_context(method).Process(target=write_in_child, args=arguments)
        child.start()
        child.join()
        assert arguments[0].read_text() == own
    shutil.copytree(out / "board", out / "scratch")
    shutil.copy2(out / "config.json", out / "scratch")
    shutil.move(out / "scratch/config.json", out / "copied.json")
    shutil.rmtree(out / "scratch")
    os.mkdir(out / "dated")
    np.savez(out / "dated/arrays.npz", numbers)
    with zipfile.ZipFile(out / "dated/all.zip", "w") as archive:
        archive.write(out / "config.json")
    with tarfile.open(out / "dated/all.tar", "w") as archive:
        archive.add(out / "config.json")
    torch.jit.script(torch.nn.ReLU()).save(str(out / "dated/policy.pt"))
    sqlite3.connect(out / "dated/notes.db").execute("create table if not exists notes (text)")
    for name in hvdrl.shard(["a", "b", "c", "d"]):
        np.save(out / f"part_{name}", [ord(name)])


if __name__ == "__main__":
    main()
