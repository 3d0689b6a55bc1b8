"""One checkpoint, written by rank 0, without a collective in `save`.

Another rank saves to a private copy, and reads that copy if it loads the path again. When the ranks
next meet, a copy is dropped if rank 0 wrote that file, and put in place if it was the rank's own.
"""

import os
import re
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from hvdrl.base.frames import call_site
from hvdrl.base.messages import log
from hvdrl.comm.group import Group


class _Save(NamedTuple):
    site: str
    copy: Path | None


class Files:
    """Knows where this rank has really put each file that the script saved."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._saves: dict[str, _Save] = {}
        self._leaders: dict[str, str] = {}
        self._folder: str | None = None

    def for_writing(self, path: Any) -> Any:
        """Where this rank should write what the script saves to `path`."""
        if not isinstance(path, (str, os.PathLike)):
            return path  # An open file has been truncated already, so every rank has to fill it.
        real = os.path.abspath(path)
        if self._folder and real.startswith(self._folder):
            return path
        copy = self._saves[real].copy if real in self._saves else None
        if self._group.rank and copy is None:
            self._folder = self._folder or tempfile.mkdtemp(prefix="hvdrl-saves-")
            copy = Path(tempfile.mkdtemp(dir=self._folder), os.path.basename(real))
        self._saves[real] = _Save(call_site(short=True), copy)
        return str(copy) if copy else path

    def for_reading(self, path: Any) -> Any:
        save = self._saves.get(os.path.abspath(path)) if isinstance(path, (str, os.PathLike)) else None
        return str(save.copy) if save and save.copy else path

    def settle(self) -> None:
        """A collective. Afterwards every rank can read the files of all."""
        own = {path: save.site for path, save in self._saves.items()}
        ranks = self._group.gather("settle saved files", own)
        if 0 not in ranks or not any(ranks.values()):
            return
        self._leaders.update(ranks[0])
        for path, save in list(self._saves.items()):
            if save.copy and self._is_own(path, save.site):
                log.debug("files: %s is this rank's own, and is put in place", path)
                os.makedirs(os.path.dirname(path), exist_ok=True)
                shutil.move(save.copy, path)
            elif save.copy and not (path in self._leaders and os.path.exists(path)):
                continue  # Its name holds a time, or rank 0 is on another host: the script may yet load it.
            if save.copy:
                shutil.rmtree(save.copy.parent)
            del self._saves[path]
        self._group.gather("settle saved files", None)

    def _is_own(self, path: str, site: str) -> bool:
        """Rank 0 never saved from that line, or saved under the same name with 0 for this rank's number."""
        if path in self._leaders:
            return False
        rank = str(self._group.rank)
        numbers = [match for match in re.finditer(r"\d+", path) if int(match[0]) == int(rank)]
        twins = [path[: m.start()] + m[0].replace(rank, "0") + path[m.end() :] for m in numbers]
        twins.append(re.sub(rf"(?<!\d){rank}(?!\d)", "0", path))
        return site not in self._leaders.values() or any(twin in self._leaders for twin in twins)

    def rename(self, src: Any, dst: Any, really: Callable[[], None]) -> None:
        """A script may save under a temporary name, and then move the file into place."""
        save = self._saves.pop(os.path.abspath(src), None) if isinstance(src, (str, os.PathLike)) else None
        if save is None or save.copy is None:
            really()
        if save:
            replaced = self._saves.get(os.path.abspath(dst))
            if replaced and replaced.copy:
                shutil.rmtree(replaced.copy.parent)
            self._saves[os.path.abspath(dst)] = save

    def close(self) -> None:
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)
