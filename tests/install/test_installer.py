"""`make setup` runs the real build. These are the installer's other paths."""

import shutil

import pytest

from hvdrl import SetupError
from hvdrl.install import source
from hvdrl.install.target import NO_MPI, current_target
from tests.support.processes import HVDRL


def test_a_second_install_does_nothing(launch, folder):
    ended = launch(*HVDRL, "install-horovod", env={"XDG_CACHE_HOME": str(folder)})
    assert ended.code == 0, ended
    assert "already installed" in ended.out + ended.err
    assert list(folder.iterdir()) == []


def test_a_file_with_another_hash_is_not_unpacked(tmp_path):
    (tmp_path / "horovod.tar.gz").write_bytes(b"something else")
    with pytest.raises(SetupError, match=f"is not the Horovod 0.28.1 release.* not {source.SHA256}"):
        source.unpack(tmp_path / "horovod.tar.gz", tmp_path)


def test_missing_tools_come_with_the_command(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(SetupError, match=r"needs c\+\+, which .* apt-get install.* Without root"):
        current_target()


def test_a_machine_without_mpi_gets_a_build_of_its_own(monkeypatch, tmp_path):
    with_mpi = current_target()
    for tool in ("c++", "make"):
        (tmp_path / tool).symlink_to(shutil.which(tool))
    monkeypatch.setenv("PATH", str(tmp_path))
    assert (current_target().mpi, current_target().key == with_mpi.key) == (NO_MPI, False)


@pytest.mark.slow
def test_a_failed_build_names_the_cause_and_keeps_the_log(launch, folder):
    env = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": ""}
    ended = launch(*HVDRL, "install-horovod", "--force", "--cache-dir", folder, env=env)
    (log,) = folder.glob("*/build.log")
    assert (ended.code, "with --sdist" in ended.err, str(log) in ended.err) == (1, True, True), ended
    assert "No matching distribution" in log.read_text()
