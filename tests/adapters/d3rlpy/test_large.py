"""An agent with a large pixel encoder, at the real size from which gradients travel early."""

import math
from unittest import mock

import d3rlpy
import numpy as np
import pytest
from torch.optim.optimizer import register_optimizer_step_post_hook

import hvdrl
from hvdrl.base.fingerprint import checksum
from hvdrl.sync import buffer as buffers
from tests.adapters.d3rlpy.support import QUIET, buffer
from tests.support.watching import early_sums


@pytest.mark.parametrize(("name", "large_optimizers"), [("DiscreteCQL", 1), ("SAC", 2)])
@pytest.mark.ranks(via=["mpi"], job=False)
def test_the_early_sum_gives_the_gradients_of_the_late_one(name, large_optimizers):
    draw = np.random.Generator(np.random.PCG64(0))
    actions = draw.integers(3, size=(4, 8, 1)) if name == "DiscreteCQL" else draw.random((4, 8, 1), "f")
    frames, rewards = draw.integers(256, size=(4, 8, 4, 84, 84), dtype="u1"), draw.random((4, 8, 1), "f")
    episodes = [d3rlpy.dataset.Episode(*parts, True) for parts in zip(frames, actions, rewards, strict=True)]
    config = getattr(d3rlpy.algos, f"{name}Config")
    encoders = [field for field in config.__dataclass_fields__ if field.endswith("encoder_factory")]
    settings = dict.fromkeys(encoders, d3rlpy.models.PixelEncoderFactory(feature_size=768))

    @hvdrl.distribute
    def train():
        gradients = []

        def note(optimizer, *_):
            gradients.append([checksum(param.grad) for param in optimizer.param_groups[0]["params"]])

        d3rlpy.seed(0)
        scaler = d3rlpy.preprocessing.PixelObservationScaler()
        algo = config(batch_size=4, n_critics=1, observation_scaler=scaler, **settings).create()
        with register_optimizer_step_post_hook(note):
            algo.fit(buffer(episodes), 9, 9, **QUIET)
        assert hvdrl.gather(gradients) == [gradients] * 2
        return gradients

    with mock.patch.object(buffers, "LARGE", math.inf), early_sums() as none:
        late = train()
    with early_sums() as fates:
        assert train() == late
    assert (none, fates) == ([], [True] * 4 * large_optimizers)
    assert len({tuple(step) for step in late}) == len(late) >= 9
