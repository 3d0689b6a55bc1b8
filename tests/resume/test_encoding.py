"""State survives a checkpoint's encoding, and no file's code is run."""

import io
import os
import pickle
import random
from collections import Counter, deque

import numpy as np
import pytest
import torch

from hvdrl.resume import encoding


def value(draw, depth):
    shape = [draw.randrange(3) for _ in range(draw.randrange(3))]
    numbers = np.random.default_rng(draw.randrange(99)).normal(size=shape) * 9
    leaves = [
        *(None, True, draw.getrandbits(128), draw.random(), "ü\0", draw.randbytes(draw.randrange(4))),
        *(np.asarray(numbers).astype(kind).T for kind in ("f2", ">f8", "i8", "?", "U3", object)),
        *(
            np.float32(draw.random()),
            torch.tensor(numbers).bfloat16(),
            torch.arange(9)[::4],
            torch.Size(shape),
        ),
    ]
    if not depth:
        return draw.choice(leaves)
    items = [value(draw, draw.randrange(depth)) for _ in range(draw.randrange(4))]
    keyed = {(number, "array"): item for number, item in enumerate(items)}
    return draw.choice(
        [items, tuple(items), ("array", *items), deque(items, 5), keyed, Counter(shape), set(shape)]
    )


@pytest.mark.parametrize("seed", range(5))
def test_values_come_back_as_they_were(seed):
    draw = random.Random(seed)
    for _ in range(40):
        original = value(draw, 3)
        assert repr(encoding.loads(encoding.dumps(original))) == repr(original)


def test_a_view_does_not_bring_its_whole_storage():
    assert len(encoding.dumps(torch.zeros(100_000)[:2])) < 5000


def test_pickled_code_is_not_run(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    torch.save(MakesAFolder(), data := io.BytesIO())
    with pytest.raises(pickle.UnpicklingError):
        encoding.loads(data.getvalue())
    assert not (tmp_path / "made").exists()
