"""The files that this process and its children have open."""

import os
from contextlib import suppress

import psutil

from hvdrl.files.scope import within


def held(root: str) -> set[str]:
    """The paths in that folder which are open, or are a child's argument or working directory."""
    own = psutil.Process()
    found = {file.path for file in own.open_files()}
    for child in own.children(recursive=True):
        with suppress(psutil.Error):
            found |= {*child.cmdline(), child.cwd(), *(file.path for file in child.open_files())}
    return {path for path in found if within(path, root)}


def redirect(old: str, new: str) -> None:
    """Have this process's handles on one file go on in its copy. A script often leaves its log open until it exits."""
    for file in psutil.Process().open_files():
        if file.path == old:
            descriptor = os.open(new, file.flags & (os.O_ACCMODE | os.O_APPEND))
            os.lseek(descriptor, file.position, os.SEEK_SET)
            os.dup2(descriptor, file.fd, os.get_inheritable(file.fd))
            os.close(descriptor)
