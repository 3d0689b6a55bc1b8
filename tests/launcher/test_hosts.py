"""Hosts as people write them become arguments that Horovod's shell commands can hold."""

import os
import shlex
from pathlib import Path

import pytest
from packaging.version import Version

from hvdrl.host.slurm import Allocation, gpus_by_nodes, per_node
from hvdrl.launcher.hosts import Hosts
from hvdrl.launcher.srun import gpu_request, placing


def test_a_host_file_that_is_a_pipe():
    read, write = os.pipe()
    os.write(write, b"a slots=2  # ours\n\nb:3\na\n")
    os.close(write)
    hosts = Hosts(hostfile=Path(f"/dev/fd/{read}"))
    assert hosts.slots == {"a": 3, "b": 3}
    assert hosts.arguments(4) == ["-np", "4", "-H", "a:3,b:3"]
    os.close(read)


def test_the_discovery_scripts_path_is_quoted(folder):
    script = folder / "it's hosts.sh"
    script.touch(0o755)
    words = Hosts(min_np=1, host_discovery_script=script).arguments(2)
    assert shlex.split(words[words.index("--host-discovery-script") + 1]) == [str(script)]


@pytest.mark.parametrize(
    ("given", "text"),
    [
        ({"hosts": "a:2; echo"}, "is not a host"),
        ({"hosts": "-oOption:2"}, "is not a host"),
        ({"hosts": "a:0"}, "is not a host"),
        ({"hosts": ""}, "names no host"),
        ({"hosts": "a:1"}, "more than the hosts' 1 slots"),
        ({"hosts": "a:2", "hostfile": Path("hosts")}, "Give only one"),
        ({"network_interface": "eth0 x"}, "is not a network interface"),
        ({"hosts": "a:2,b:2", "min_np": 3}, "must lie between"),
        ({"min_np": 1}, "two or more hosts"),
        ({"host_discovery_script": Path(__file__)}, "chmod"),
    ],
)
def test_bad_hosts(given, text):
    with pytest.raises(ValueError, match=text):
        Hosts(**given).arguments(2)


def test_a_host_file_as_editors_and_open_mpi_write_it(tmp_path):
    text = "a slots = 2 max_slots=4\r\n\r\nb\tMAX-SLOTS=3\r\n"
    (path := tmp_path / "my hosts").write_text(text, "utf-8-sig")
    assert Hosts(hostfile=path).slots == {"a": 2, "b": 3}
    path.write_text(text, "utf-16")
    with pytest.raises(ValueError, match="my hosts is not UTF-8"):
        Hosts(hostfile=path).arguments(2)


def test_ranks_fill_an_allocations_slots_and_then_its_cores():
    assert per_node("4(x2),2") == [4, 4, 2]
    job = Allocation("7", {"a": 2, "b": 1}, {"a": 2, "b": 4}, {})
    assert [job.spread(ranks) for ranks in (1, 3, 6)] == [{"a": 1}, {"a": 2, "b": 1}, {"a": 2, "b": 4}]
    with pytest.raises(ValueError, match="more than the 6 cores"):
        job.spread(7)


def test_the_gpus_in_a_jobs_details():
    details = """
       JOB_GRES=gpu:21
         Nodes=a[1-2,4] CPU_IDs=0-3 Mem=0 GRES=gpu:2(IDX:0-1)
         Nodes=b CPU_IDs=0,2 Mem=512 GRES=nic:1(IDX:0),gpu:a100:3(IDX:0,2-3),gpu:1g.5gb:1(IDX:4)
         Nodes=c CPU_IDs=0 Mem=0 GRES=gpu:3090:4(IDX:0-3),gpumem(CNT:8)
         Nodes=d CPU_IDs=0 Mem=0 GRES=gpu(CNT:7)
         Nodes=e CPU_IDs=0 Mem=0 GRES=
    """
    assert gpus_by_nodes(details) == {"a[1-2,4]": 2, "b": 4, "c": 4, "d": 7}


def test_sruns_list_of_nodes_comes_without_their_count():
    """Since 23.11.4 srun exits if it gets both. `make test-slurm-current` runs a real one."""
    assert placing({"a": 1, "b": 2}) == ["--ntasks=3", "--nodelist=a,b,b", "--distribution=arbitrary"]


@pytest.mark.parametrize(
    ("ranks", "gpus", "release", "flags"),
    [
        ({"a": 2}, {}, "24.11", ""),
        ({"a": 2}, {"a": 2, "b": 4}, "24.11", "--gpus-per-node=2"),
        ({"a": 4, "b": 1}, {"a": 4, "b": 4}, "24.11", "--gpus-per-node=4"),
        ({"a": 2, "b": 4}, {"a": 2, "b": 4}, "24.11", "--gpus-per-task=1 --gpu-bind=none"),
        ({"a": 2, "b": 4}, {"a": 2, "b": 4}, "22.05", "--gpus-per-task=1"),
        ({"a": 4, "b": 4}, {"a": 2, "b": 2}, "24.11", "--gpus-per-node=2"),
    ],
)
def test_the_gpus_that_a_step_asks_for(ranks, gpus, release, flags):
    assert gpu_request(ranks, gpus, lambda: Version(release)) == flags.split()
