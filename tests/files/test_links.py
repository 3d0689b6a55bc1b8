"""A trial's folder of links."""

import glob
import os
import subprocess
import sys

from hvdrl.files.links import Links
from hvdrl.host.trial import Trial, take_gpus
from tests.support.processes import write_script


def test_a_sweep_inside_a_folder_of_inputs_hides_only_itself(folder):
    (folder / "runs/sweep/trial").mkdir(parents=True)
    (folder / "runs/old").mkdir()
    (folder / "runs/old/base.pt").write_text("base")
    links = Links(str(files := folder / "runs/sweep/trial/files"), str(folder))
    for _ in range(2):
        links.lay(but=str(folder / "runs/sweep"))
        assert glob.glob("**/*.*", root_dir=files, recursive=True) == ["runs/old/base.pt"]
    links.detach(str(files / "runs/old"), deep=True)
    (files / "runs/old/base.pt").write_text("own")
    os.rename(files / "runs/old", files / "moved")
    links.clear()
    assert (os.listdir(files), (folder / "runs/old/base.pt").read_text()) == (["moved"], "base")


def test_programs_write_the_trials_own_files(folder):
    """`save.sh` hides which files it writes, and `large` and `huge` are too big to be copied at the start."""
    small = ["notes.txt", "logs/old/a.txt", "data/read.txt"]
    for name in small:
        write_script(folder, "mine", name)
    write_script(
        folder, "echo more >> notes.txt; echo own > logs/old/a.txt; echo new > logs/new.txt", "save.sh"
    )
    for name, size in [("large", 70 << 20), ("huge", 1 << 30)]:
        (folder / name).touch()
        os.truncate(folder / name, size)
    links = Links(str(files := folder.parent / "trial/files"), str(folder))
    links.lay()
    script = "import os, subprocess; from hvdrl.intercept import trial; trial.enter(0)\n"
    script += "os.system('sh save.sh; head -c1 huge'); subprocess.run(['cp', 'data/read.txt', 'large'])"
    env = os.environ | Trial(links.root, links.source, {}, {}).variables()
    subprocess.run([sys.executable, "-c", script], cwd=files, env=env, check=True, timeout=60)
    links.clear()
    own = {str(path.relative_to(files)): path.read_text() for path in files.rglob("*") if path.is_file()}
    assert own == {
        "notes.txt": "minemore\n",
        "logs/old/a.txt": "own\n",
        "logs/new.txt": "new\n",
        "large": "mine",
    }
    assert [(folder / name).read_text() for name in small] == ["mine"] * 3
    assert ((folder / "large").stat().st_size, os.listdir(folder / "logs")) == (70 << 20, ["old"])


def test_a_trials_gpus_count_among_the_visible_ones(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-a, 5,7")
    take_gpus([1, 2])
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "5,7"
