"""Which plain loops count as several trainings."""

import pytest
import torch

from hvdrl.base.state import JobState
from hvdrl.options import Options
from hvdrl.report.sequence import Sequence


@pytest.mark.parametrize(
    ("program", "trainings"),
    [
        ("seed new new step seed new new step seed new new step", 3),
        ("new step new repeat step", 2),
        ("seed new step seed same step", 1),  # A second phase of one model.
        ("seed new step seed new", 1),  # A model that is only loaded.
        ("new new step seed new step seed new repeat step", 1),  # A reward model that is trained anew.
        ("new step new step new step", 1),  # Meta-learning's inner copies.
        ("seed new step block seed new step seed new step", 2),
    ],
)
def test_programs(program, trainings):
    state = JobState(Options())
    sequence, found, weights, block = Sequence(state), 1, [], None
    for word in program.split():
        if word in ("new", "same"):
            weights += [torch.zeros(1, requires_grad=True)] * (word == "new")
            sequence.built(optimizer := torch.optim.SGD(weights[-1:]))
        elif word == "seed":
            sequence.hint()
        elif word == "block":
            block = sequence.one_training()
            block.__enter__()
        else:
            state.count_step(optimizer) if word == "step" else None
            found += sequence.starts_another(repeats=word == "repeat")
    assert found == trainings
