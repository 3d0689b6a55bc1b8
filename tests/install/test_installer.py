"""`make setup` runs the real build. These are the installer's other paths."""

import pytest

from hvdrl import SetupError
from hvdrl.install import source
from hvdrl.install.target import current_target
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
    with pytest.raises(SetupError, match=r"needs c\+\+, make, cmake.* apt-get install"):
        current_target()
