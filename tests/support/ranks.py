"""Runs tests marked `ranks` on real ranks, many to a launch.

    @pytest.mark.ranks(2, 3, via=["mpi", "horovod", "gloo", "nccl"], batch="split")

The test's body runs on every rank, in a folder that they share, inside a job with the given options;
`job=False` leaves the job to the body, and `gpu=True` lets it see the GPUs. It passes if it passes on every
rank. All selected tests with the same ranks and transport share one `horovodrun`, which runs pytest again.
Those that `usual` does not list are marked slow, or thorough if they are three ranks under MPI.
Those under Gloo are at best thorough.
"""

import faulthandler
import functools
import gc
import json
import os
import tempfile
from importlib import metadata
from pathlib import Path

import pytest
import torch

import hvdrl
from hvdrl.base import asked
from tests.support.processes import ROOT, Launch, gpu_variables, horovodrun

RESULTS = os.environ.get("RANK_TEST_RESULTS")
SECONDS_PER_TEST = 240
_HARNESS_ARGUMENTS = ("via", "usual", "job", "gpu")
_USUAL = ("mpi2", "horovod2", "gloo2", "nccl2")
_verdicts, _seconds = {}, {}


def pytest_configure(config):
    config.addinivalue_line("markers", "ranks(*counts, via, usual, job, gpu, **options): runs on real ranks")


@pytest.fixture
def world(request):
    """The number of ranks, and the transport."""
    return request.param


def pytest_generate_tests(metafunc):
    if mark := metafunc.definition.get_closest_marker("ranks"):
        worlds = [(n, via) for n in mark.args or [2] for via in mark.kwargs.get("via", ["mpi", "horovod"])]
        if "world" not in metafunc.fixturenames:
            metafunc.fixturenames.append("world")
        usual = mark.kwargs.get("usual", _USUAL)
        worlds = [
            pytest.param((n, via), id=f"{via}{n}", marks=_suite(f"{via}{n}", usual)) for n, via in worlds
        ]
        metafunc.parametrize("world", worlds, indirect=True)


def _suite(world, usual):
    """CI has three ranks too, since two hide errors of order and of division."""
    if world == "gloo2" and world in usual:  # Its launch is the slowest.
        return [pytest.mark.thorough]
    return [] if world in usual else [pytest.mark.thorough if world == "mpi3" else pytest.mark.slow]


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    mark = pyfuncitem.get_closest_marker("ranks")
    if mark is None:
        return None
    if RESULTS:
        _run_here(pyfuncitem, mark)
        return True
    if pyfuncitem.nodeid not in _verdicts:
        items = pyfuncitem.session.items
        later = items[items.index(pyfuncitem) :]
        _run_on_ranks([item for item in later if _launch_of(item) == _launch_of(pyfuncitem)])
    if failure := _verdicts[pyfuncitem.nodeid]:
        pytest.fail(failure, pytrace=False)
    return True


def _launch_of(item):
    if any(skip.args[0] for skip in item.iter_markers("skipif")):
        return None  # It would give no report, as if the launch had ended there.
    mark = item.get_closest_marker("ranks")
    return mark and (
        item.callspec.params["world"],
        mark.kwargs.get("gpu", False) and torch.cuda.is_available(),
    )


def _run_on_ranks(items):
    """If the launch ends in the middle of a test, those after it get another."""
    ranks, via = items[0].callspec.params["world"]
    prefix, env = horovodrun(ranks, via)
    with tempfile.TemporaryDirectory(prefix="hvdrl-test-") as temporary:
        folder = Path(temporary, "results")
        folder.mkdir()
        (folder / "tests.json").write_text(json.dumps([item.nodeid for item in items]))
        files = dict.fromkeys(str(item.path) for item in items)
        command = [
            *prefix,
            "-m",
            "pytest",
            "-q",
            "--tb=short",
            "--color=no",
            "-p",
            "no:cacheprovider",
            *files,
        ]
        env |= {"RANK_TEST_RESULTS": str(folder), "HVDRL_TRACKING": "0", "PYTHONPATH": str(ROOT)}
        if _launch_of(items[0])[1]:
            env |= gpu_variables(ranks)
        ended = Launch(command, folder, env).wait(timeout=1500)
        reports = [
            json.loads(line) for log in folder.glob("*.jsonl") for line in log.read_text().splitlines()
        ]
        stacks = "".join(path.read_text() for path in sorted(folder.glob("*.stack")))
    for item in items:
        own = sorted((r for r in reports if r["test"] == item.nodeid), key=lambda r: r["rank"])
        failures = [f"On rank {r['rank']}:\n{r['failure']}" for r in own if r["failure"]]
        if len(own) < ranks:
            failures.append(f"The launch ended in this test. {ended}\n{stacks}")
        elif item is items[-1] and not any(r["failure"] for r in reports) and (ended.code or ended.left):
            failures = [f"The launch did not end cleanly, and left {ended.left}. {ended}"]
        _verdicts[item.nodeid] = "\n\n".join(failures)
        _seconds[item.nodeid] = max((r["seconds"] for r in own), default=0)
        if len(own) < ranks:
            break


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    if RESULTS:
        by_id = {item.nodeid: item for item in items}
        items[:] = [by_id[name] for name in json.loads(Path(RESULTS, "tests.json").read_text())]
        # Each job reads all packages' entry points, which is a fifth of a short test.
        metadata.entry_points = functools.cache(metadata.entry_points)
        if os.environ.get("HVDRL_SHARE_GPUS") == "True":  # They then take the route of ranks with a GPU each.
            os.environ["NCCL_HOSTID"] = f"test-rank-{hvdrl.rank()}"


def _run_here(item, mark):
    body = functools.partial(item.obj, **{name: item.funcargs[name] for name in item._fixtureinfo.argnames})
    folder = Path(RESULTS, f"work{item.session.items.index(item)}")
    folder.mkdir(exist_ok=True)
    os.chdir(folder)
    gc.freeze()  # Each job scans the heap for generators, and the libraries' objects are most of it.
    with Path(RESULTS, f"{hvdrl.rank()}.stack").open("w") as stack:
        faulthandler.dump_traceback_later(SECONDS_PER_TEST, exit=True, file=stack)
        hvdrl.barrier()
        asked.number = asked.shard = asked.main = False  # Each test is a script of its own.
        if mark.kwargs.get("job", True):
            body = hvdrl.distribute(
                body, **{k: v for k, v in mark.kwargs.items() if k not in _HARNESS_ARGUMENTS}
            )
        body()
        faulthandler.cancel_dump_traceback_later()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_logreport(report):
    if report.when == "call":
        report.duration = _seconds.get(report.nodeid, report.duration)  # Not that of its whole launch.
    if RESULTS and (report.when == "call" or report.failed):
        failure = "" if report.passed else f"{report.longreprtext}\n{report.capstderr[-3000:]}"
        with Path(RESULTS, f"{hvdrl.rank()}.jsonl").open("a") as log:
            print(
                json.dumps(
                    {
                        "test": report.nodeid,
                        "rank": hvdrl.rank(),
                        "failure": failure,
                        "seconds": report.duration,
                    }
                ),
                file=log,
            )
