"""A trial's folder of links."""

import glob
import os

from hvdrl.files.links import Links
from hvdrl.host.trial import take_gpus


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


def test_a_trials_gpus_count_among_the_visible_ones(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-a, 5,7")
    take_gpus([1, 2])
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "5,7"
