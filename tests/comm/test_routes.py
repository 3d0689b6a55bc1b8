"""Which transport carries the gradients, and the reason that the summary gives."""

import itertools
import os

import pytest

import hvdrl
from hvdrl.comm import library
from hvdrl.comm.routes import Means, choose, nccl_advice, shares_a_gpu
from hvdrl.comm.transports import Advising
from hvdrl.host.devices import Hardware

GPUS = Means(mpi=True, gpu=True, shared_gpu=False, horovod_nccl=True, torch_nccl=True, elastic=False)


@pytest.mark.parametrize(
    ("transport", "changes", "summary", "captures"),
    [
        ("auto", {}, "Horovod (NCCL), the default for eager steps on GPUs", True),
        (
            "auto",
            {"horovod_nccl": False},
            "torch.distributed (NCCL), since Horovod was built without NCCL",
            True,
        ),
        ("auto", {"shared_gpu": True}, "mpi4py through the host's memory, since ranks share a GPU", True),
        ("auto", {"gpu": False}, "mpi4py, the fastest on CPUs", True),
        ("auto", {"gpu": False, "mpi": False}, "Horovod (Gloo), since the launch is without MPI", True),
        (
            "auto",
            {"mpi": False, "elastic": True},
            "Horovod (NCCL), the default for eager steps on GPUs",
            False,
        ),
        ("horovod", {"shared_gpu": True}, "Horovod (NCCL), as transport='horovod' asks", False),
        (
            "horovod",
            {"horovod_nccl": False},
            "Horovod (MPI) through the host's memory, since Horovod was built without NCCL",
            False,
        ),
        ("nccl", {}, "torch.distributed (NCCL), as transport='nccl' asks", True),
        ("nccl", {"gpu": False}, "torch.distributed (Gloo), as transport='nccl' asks", True),
        ("host", {}, "mpi4py through the host's memory, as transport='host' asks", False),
    ],
)
def test_the_choice(transport, changes, summary, captures):
    route = choose(transport, False, GPUS._replace(**changes))
    assert (f"{route.name}, {route.reason}", not route.no_capture) == (summary, captures)


def test_no_route_needs_what_the_launch_lacks():
    for transport, halves, *flags in itertools.product(
        ["auto", "horovod", "nccl", "host"], *[[False, True]] * 7
    ):
        means = Means(*flags)
        has_torch = not means.elastic and (means.torch_nccl or not means.gpu)
        if transport == "nccl" and not has_torch:
            with pytest.raises(hvdrl.UnsupportedError, match="Leave the option out"):
                choose(transport, halves, means)
            continue
        route = choose(transport, halves, means)
        assert route.cpu != "mpi4py" or (means.mpi and not halves)
        assert route.gpu != "horovod" or means.horovod_nccl
        assert has_torch or ("torch" not in (route.cpu, route.gpu) and route.no_capture)
        assert transport != "host" or route.gpu == "host"


def hardware(visible, gpus="xy", nccl_hosts=("", "")):
    return [
        Hardware("a", frozenset(), gpu, True, visible, name)
        for gpu, name in zip(gpus, nccl_hosts, strict=True)
    ]


def test_ranks_share_a_gpu_unless_nccl_takes_them_for_two_hosts():
    assert [shares_a_gpu(s) for s in (hardware(2), hardware(1, "xx"), hardware(1, "xx", "01"))] == [
        False,
        True,
        False,
    ]


@pytest.mark.parametrize(("visible", "named"), [(1, True), (2, False)])
def test_an_error_of_nccl_names_the_setting_that_hides_the_other_gpus(visible, named):
    class Failing:
        def start_sum(self, tensor, name):
            def finish():
                raise RuntimeError("unhandled cuda error")

            return finish

    with pytest.raises(hvdrl.SyncError, match=r"unhandled cuda error\n.*transport='host'") as raised:
        Advising(Failing(), nccl_advice(hardware(visible))).start_sum(None, "")()
    assert ("--gpus-per-task" in str(raised.value)) == named


@pytest.mark.parametrize(
    ("spare_core", "users", "cycle"), [(True, None, "0.1"), (False, None, None), (True, "5", "5")]
)
def test_horovods_cycle_is_short_only_with_a_spare_core(spare_core, users, cycle, monkeypatch):
    class Horovod:
        def init(self):
            self.read = (
                os.environ.get("HOROVOD_ENABLE_ASYNC_COMPLETION"),
                os.environ.get("HOROVOD_CYCLE_TIME"),
            )

    monkeypatch.delenv("HOROVOD_CYCLE_TIME", raising=False)
    if users:
        monkeypatch.setenv("HOROVOD_CYCLE_TIME", users)
    library.start_horovod(hvd := Horovod(), library.gpu_settings(spare_core))
    assert hvd.read == ("1", cycle)
