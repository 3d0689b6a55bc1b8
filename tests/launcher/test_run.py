"""`hvdrl run` starts a script as `python` would."""

import json
import os
import sys

import pytest

from tests.support.processes import HVDRL, Launch, horovodrun, hvdrl_run, write_script

ARGUMENTS = ["--log", "a b", "--host", ":", "", "it's", '"$HOME"; `x`', "-np", "3", "--help", "é報"]
REPORT = """
import json, sys, pickle, torch, neighbour
class Config: ...
if __name__ == "__main__":
    pickle.dumps(Config())
    w = torch.zeros(1, requires_grad=True)
    optimizer = torch.optim.SGD([w], lr=1)
    (w * neighbour.gradient()).sum().backward()
    optimizer.step()
    if neighbour.gradient() == 1:
        sys.stderr.buffer.write(b"\\r10%\\r100% \\xff\\n")
    print(json.dumps([sys.argv, sys.path[0], w.item()]))
    sys.exit(7)
"""
NEIGHBOUR = "import hvdrl\ndef gradient(): return 1 + hvdrl.rank()"


@pytest.mark.parametrize(("ranks", "via", "weight"), [(1, "mpi", -1), (2, "mpi", -1.5), (2, "gloo", -1.5)])
def test_arguments_path_output_and_exit_code(launch, folder, ranks, via, weight):
    script = write_script(folder, REPORT, "my code/train.py")
    write_script(folder, NEIGHBOUR, "my code/neighbour.py")
    write_script(folder, "raise ImportError('the working directory is not on the path')", "torch.py")
    ended = launch(*hvdrl_run(ranks, via), script, *ARGUMENTS)
    assert (ended.code, ended.left) == (7, []), ended
    assert json.loads(ended.out) == [[script, *ARGUMENTS], str(folder / "my code"), weight]
    assert "\n10%\n100% \ufffd\n" in ended.err  # No tag before each update of a progress bar.


@pytest.mark.slow
def test_a_module_under_horovodrun(launch, folder):
    write_script(folder, REPORT.replace("sys.exit(7)", ""), "agents/__main__.py")
    write_script(folder, NEIGHBOUR, "neighbour.py")
    prefix, _ = horovodrun(2)
    ended = launch(*prefix, "-m", "hvdrl", "run", "-m", "agents", "x y")
    assert ended.code == 0, ended
    argv, path, weight = json.loads(ended.out.replace("[1,0]<stdout>:", ""))
    assert (argv, path, weight) == ([str(folder / "agents/__main__.py"), "x y"], str(folder), -1.5)


@pytest.mark.parametrize(
    ("words", "text"),
    [
        (["missing.py"], "There is no script 'missing.py'"),
        (["python", "train.py"], "Leave out `python`"),
        (["--batch", "half", "train.py"], "Use 'per_rank' or 'split'"),
        (["-np", "0", "train.py"], "0 is not in the range"),
        (["--chekc-every", "5", "train.py"], "--check-every"),
    ],
)
def test_a_bad_command_line(launch, folder, words, text):
    write_script(folder, "")
    ended = launch(*HVDRL, "run", *words)
    assert (ended.code, text in ended.err, "Traceback" in ended.err) == (2, True, False), ended


def test_the_scripts_own_argument_turns_tracking_off(launch, folder):
    source = """
    import torch, hvdrl

    @hvdrl.distribute(tracking=False)
    def main():
        torch.optim.SGD([torch.zeros(1, requires_grad=True)]).step()
        hvdrl.log({"loss": 1})

    main()
    """
    ended = launch(*hvdrl_run(1), write_script(folder, source), tracking=True)
    assert (ended.code, "MLflow      off" in ended.err) == (0, True), ended
    assert [path.name for path in folder.iterdir()] == ["train.py"]


@pytest.mark.thorough
def test_missing_horovod_names_the_command(launch, folder):
    source = "import sys, hvdrl\nsys.modules['horovod'] = None\nhvdrl.distribute(lambda: None)()"
    prefix, _ = horovodrun(2)
    ended = launch(*prefix, write_script(folder, source))
    assert ended.code != 0
    assert "Horovod is not installed. Run `hvdrl install-horovod`" in ended.err, ended


def test_the_public_names_load_neither_horovod_nor_mlflow(launch):
    heavy = "{'horovod', 'mlflow', 'mpi4py'}"
    ended = launch(
        sys.executable, "-c", f"import sys; from hvdrl import *; print({heavy} & set(sys.modules))"
    )
    assert ended.out == "set()\n", ended


def test_flags_as_users_type_them(launch, folder):
    source = "import sys, hvdrl.adapter as a; o = a.Session.current().options\n"
    source += "print(o.check_every, o.tracking, o.shard, *sys.argv[1:])"
    flags = [
        "--check-every",
        "1e3",
        "--grace",
        "2min",
        "--tracking",
        "False",
        "--no-shard=no",
        "--gloo",
        "off",
    ]
    ended = launch(*hvdrl_run(1), *flags, write_script(folder, source), "--tracking", "false", tracking=True)
    assert ended.out == "1000 False True --tracking false\n", ended
    for bad, cause in [
        ("--grace=soon", "not a time"),
        ("--shard=maybe", "not true or false"),
        ("--keep-last=1.5", "whole"),
    ]:
        assert cause in launch(*hvdrl_run(1), bad, "train.py").err


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can make namespaces")
def test_two_launches_whose_mpiruns_have_one_process_id(folder):
    """As in two containers with one host name and one temporary folder."""
    source = """
    import os, pathlib, sys, time, hvdrl
    segments = {line.split()[5] for line in open("/proc/self/maps") if "_segment." in line}
    hvdrl.barrier()
    pathlib.Path(hvdrl.local(f"ready{sys.argv[1]}")).touch()
    while not os.path.exists(hvdrl.local(f"ready{1 - int(sys.argv[1])}")):
        time.sleep(0.05)
    print(hvdrl.sum(1), os.environ["OMPI_MCA_orte_jobfam_session_dir"], *segments)
    """
    apart = ["unshare", "--pid", "--fork", "--mount-proc", "env", "-uOMPI_MCA_orte_tmpdir_base"]
    command = [
        *apart,
        "-uPRTE_MCA_prte_tmpdir_base",
        *hvdrl_run(2),
        "--no-tracking",
        write_script(folder, source),
    ]
    ends = [launch.wait() for launch in [Launch([*command, number], folder) for number in range(2)]]
    assert [(ended.code, ended.out[:2]) for ended in ends] == [(0, "2 ")] * 2, ends
    first, second = (set(ended.out.split()[1:]) for ended in ends)
    assert (len(first), first & second) == (3, set())
    assert not any(os.path.exists(os.path.dirname(path)) for path in first | second)
