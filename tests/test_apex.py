"""The Ape-X example's parts."""

import numpy as np
import pytest

import hvdrl
from examples import apex_ddpg
from tests.support import tracking
from tests.support.models import assert_distinct, assert_same_everywhere, of_rank
from tests.support.processes import ROOT, hvdrl_run
from tests.support.watching import every_step_compared

SHORT = ["--steps", "30", "--warm-up", "20", "--episodes", "1"]


@pytest.mark.ranks(2, via=["mpi"])
def test_importance_weights_are_those_of_one_replay(monkeypatch):
    """With full correction, each row of the job counts alike, whichever shard it is in."""
    monkeypatch.setattr(apex_ddpg, "BETA", 1)
    errors, replay = of_rank(np.array([1.0, 9.0]), np.array([0.1, 30.0, 200.0])), apex_ddpg.ReplayShard(4)
    replay.add(np.zeros((len(errors), 7)), errors)
    np.random.seed(0)
    places, weights = replay.sample(400_000)
    totals = np.concatenate(hvdrl.gather(np.bincount(places, weights)))
    assert totals == pytest.approx([totals.mean()] * 5, rel=0.08)
    assert max(hvdrl.gather(weights.max())) == pytest.approx(1)


def test_rows_hold_three_steps():
    actor = apex_ddpg.Actor(sigma=0)
    first = actor.observation
    *early, (row,) = (actor.step(action) for action in (1.0, 0.5, 0.0))
    assert early == [[], []]
    assert row == pytest.approx([*first, 1, -0.01 * (1 + 0.99 * 0.25), 0.99**3, *actor.observation])


@pytest.mark.ranks(2, job=False)
def test_ranks_are_one_learner(monkeypatch):
    batches, sigmas, update, build = [], [], apex_ddpg.Learner.update, apex_ddpg.Actor.__init__

    def watched(learner, rows, weights):
        batches.append(rows.tolist())
        assert_same_everywhere(learner.critic_target)
        return update(learner, rows, weights)

    monkeypatch.setattr(apex_ddpg.Learner, "update", watched)
    monkeypatch.setattr(
        apex_ddpg.Actor, "__init__", lambda self, sigma: sigmas.append(sigma) or build(self, sigma)
    )
    monkeypatch.setattr("sys.argv", ["apex", *SHORT])
    with every_step_compared(at_least=20):
        apex_ddpg.main()
    assert_distinct(batches[0])
    assert len({sigma for own in hvdrl.gather(sigmas) for sigma in own}) == 8


@pytest.mark.slow
def test_one_run_and_one_model(launch, folder):
    ended = launch(*hvdrl_run(2), ROOT / "examples/apex_ddpg.py", *SHORT, tracking=True)
    assert (ended.code, "mean return" in ended.out, "HvdrlWarning" in ended.err) == (0, True, False), ended
    assert [run.info.status for run in tracking.runs(folder)] == ["FINISHED"]
    assert [path.name for path in folder.glob("*.pt")] == ["apex_policy.pt"]
