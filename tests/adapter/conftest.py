import shutil
from pathlib import Path

import pytest

from tests.support.processes import write_script


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Installs `myrl`, with an adapter of this source, for the processes that the test starts."""
    site = tmp_path / "site"
    write_script(site, "Name: myrl-hvdrl", "myrl_hvdrl-1.dist-info/METADATA")
    write_script(
        site, "[hvdrl.adapters]\nmyrl = myrl_hvdrl:MyRLAdapter", "myrl_hvdrl-1.dist-info/entry_points.txt"
    )
    shutil.copy(Path(__file__).with_name("myrl.py"), site)
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=":")
    return lambda source: write_script(site, source, "myrl_hvdrl.py")
