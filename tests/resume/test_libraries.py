"""d3rlpy's offline loops resume."""

from pathlib import Path

import d3rlpy
import pytest

import hvdrl
from tests.adapters.d3rlpy.support import QUIET, buffer, create, record, tensors
from tests.resume.support import moved, preempted, signal_last_rank
from tests.support.models import bits

on_ranks = pytest.mark.ranks(2, via=["mpi"], job=False)


def as_bits(named):
    return {name: bits(tensor) for name, tensor in named.items()}


@pytest.mark.thorough
@on_ranks
@pytest.mark.parametrize("name", ["SAC", "TD3", "DiscreteCQL", "DecisionTransformer"])
def test_d3rlpy_fit_is_exact(name):
    def fit(stop_at=None):
        def callback(algo, epoch, step):
            steps.append(step)
            if step == stop_at:
                signal_last_rank()

        d3rlpy.seed(0)
        small = {"context_size": 3, "num_layers": 1, "max_timestep": 20} if "Trans" in name else {}
        algo, steps = create(name, **small), []
        data = buffer(record(task="CartPole-v1" if "Discrete" in name else "Pendulum-v1"))
        hvdrl.forget(steps)
        epochs = algo.fit(data, n_steps=12, n_steps_per_epoch=4, callback=callback, show_progress=False)
        losses = [{k: v for k, v in metrics.items() if "time" not in k} for _, metrics in epochs or ()]
        return steps, losses, as_bits(tensors(algo))

    preempted(fit, 7, checkpoint_dir="first", checkpoint_every=7)
    steps, *resumed = hvdrl.distribute(fit, checkpoint_dir=moved())()
    (logs,) = Path("d3rlpy_logs").iterdir()
    assert sorted(path.name for path in logs.glob("*.d3")) == ["model_12.d3", "model_4.d3", "model_8.d3"]
    assert (steps, *resumed) == ([8, 9, 10, 11, 12], *hvdrl.distribute(fit)()[1:])


@on_ranks
def test_a_worse_model_does_not_replace_the_best():
    def fit(stop_at=None):
        algo, best, history = create("SAC"), 0, []
        for epoch, _ in algo.fitter(buffer(), n_steps=10, n_steps_per_epoch=2, **QUIET):
            history.append(score := [1, 5, 2, 3, 4][epoch - 1])
            if score > best:
                best = score
                Path("best").write_text(str(epoch))
            if epoch == stop_at:
                signal_last_rank()
        return best, history

    d3rlpy.seed(0)
    preempted(fit, 3, checkpoint_dir="first", checkpoint_every=2)
    assert hvdrl.distribute(fit, checkpoint_dir=moved())() == (5, [1, 5, 2, 3, 4])
    assert Path("best").read_text() == "2"
