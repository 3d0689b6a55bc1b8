"""A whole d3rlpy script, as its author would start it."""

import ast
import re
import sys

import pytest

from tests.support import tracking
from tests.support.processes import ROOT, WITHOUT_HVDRL, horovodrun, write_script

SCRIPT = """
import d3rlpy, numpy as np, hvdrl
from tests.adapters.d3rlpy.support import buffer, create, tensors

def main():
    d3rlpy.seed(0)
    algo = create("CQL")
    history = algo.fit(buffer(), n_steps=20, n_steps_per_epoch=10)
    losses = [metrics["critic_loss"] for _, metrics in history]
    print(f"result {losses, algo.predict(np.ones((1, 3))).tolist(), np.random.rand()};")
"""
ENV = {"PYTHONPATH": str(ROOT)}


def results(ended):
    assert ended.code == 0, ended
    return [ast.literal_eval(text) for text in re.findall(r"result (.*);", ended.out)]


@pytest.mark.thorough
@pytest.mark.slow
def test_three_ranks_leave_one_folder_one_run_and_a_plain_model(launch, folder):
    script = write_script(folder, SCRIPT + "hvdrl.distribute(main)()")
    ((losses, action, _),) = results(launch(*horovodrun(3)[0], script, tracking=True, env=ENV))
    (logs,) = (folder / "d3rlpy_logs").iterdir()
    (run,) = tracking.runs(folder)
    metrics, params = run.data.metrics, run.data.params
    assert run.info.status == "FINISHED"
    assert tracking.curve(folder, run, "critic_loss") == [(10, losses[0]), (20, losses[1])]
    assert [params[key] for key in ("d3rlpy.type", "d3rlpy.batch_size", "hvdrl.size")] == ["cql", "8", "3"]
    assert (params["hvdrl.effective_batch"], metrics["hvdrl/samples_seen"]) == ("24", 20 * 24)
    assert metrics["hvdrl/samples_per_second"] > 0
    assert 0 < metrics["hvdrl/communication_share"] + metrics["hvdrl/waiting_share"] < 1
    assert metrics["hvdrl/slowest_rank"] in (0, 1, 2)

    load = """
import d3rlpy, numpy as np
for path in sys.argv[1:]:
    print(f"result {d3rlpy.load_learnable(path).predict(np.ones((1, 3))).tolist()};")
"""
    files = [logs / "model_20.d3", tracking.artifact(run, "model.d3")]
    first, second = results(launch(sys.executable, "-c", WITHOUT_HVDRL + load, *files))
    assert first[0] == second[0] == pytest.approx(action[0], abs=1e-6)  # With another number of threads.


@pytest.mark.thorough
def test_one_process_gives_the_undecorated_numbers(launch, folder):
    script = write_script(folder, SCRIPT + "main()\nhvdrl.distribute(main)()")
    plain, decorated = results(launch(sys.executable, script, tracking=True, env=ENV))
    assert decorated == plain
