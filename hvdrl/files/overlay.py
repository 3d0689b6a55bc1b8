"""The view of a rank above 0: the disk as it was, with the rank's own writes on top.

Its layer is on the disk, so the rank's children and the programs that it starts share it, and it outlasts a kill.
"""

import errno
import os
import posix
import shutil
import stat
import zlib
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from hvdrl.base import asked
from hvdrl.files import scope
from hvdrl.files.below import Below, exists
from hvdrl.files.journal import SMALL, Journal
from hvdrl.files.layer import Layer
from hvdrl.files.view import MIRRORED, Mode, View

_MIRRORED_NAMES, _MIRRORED_BYTES = 2000, 64 << 20


class Overlay(View):
    """A rank reads back, lists, renames and removes what it wrote, and waits for nobody."""

    def __init__(
        self,
        folder: str,
        covered: scope.Scope,
        rounds: Callable[[], int] | None,
        aside: str,
        journal: str,
        opened: float,
    ) -> None:
        super().__init__(folder, covered, rounds)
        self.layer = Layer(aside, covered.start)
        self.root = self.layer.root
        self.below = Below(Journal(journal), opened, lambda: self._rounds() if self._rounds else None)
        self.placed: set[str] = set()
        """The real files that are this rank's own."""
        self.removed: set[str] = set()
        """What it has hidden since the ranks last met."""
        self.has_links = False
        self._kinds: set[tuple[str, str]] = set()

    def meant(self, path: str) -> str:
        return path[len(self.root) :] or "/" if path.startswith(self.root) else path

    def read(self, path: str, follow: bool = True) -> str:
        path = self._followed(path, follow) if self.has_links else path
        if not exists(own := self.root + path):
            return self._lower(path) or own
        return path if _is_folder(own) and self.below.find(path) == path else own

    def is_as_on_disk(self, folder: str) -> bool:
        plain = not (self.has_links or self.flags[MIRRORED] or exists(self.root + folder))
        return plain and self.below.is_as_on_disk(folder)

    def names(self, folder: str) -> list[str]:
        """Raises as `os.listdir` does. Where this rank writes a kind of file itself, it does not list rank 0's."""
        folder = self._followed(folder, True)
        # Twice, since rank 0 may be removing it.
        if not os.path.isdir(self.read(folder)) and not os.path.isdir(found := self.read(folder)):
            raise _error(errno.ENOTDIR if exists(found) else errno.ENOENT, folder)
        lower = self.below.names(folder)
        if self._is_mirrored(folder):
            lower = [name for name in lower if self._lower(f"{folder}/{name}")]
        if not os.path.isdir(self.root + folder):
            return lower
        if not (asked.number or asked.shard):
            own = {kind for kind in {*map(_kind, lower)} if exists(self._marker(folder, kind))}
            lower = [
                name for name in lower if _kind(name) not in own or not self._is_rank_0s(f"{folder}/{name}")
            ]
        return list(dict.fromkeys(lower + posix.listdir(self.root + folder)))

    def differing(self, folder: str) -> list[str]:
        own = posix.listdir(self.root + folder) if _is_folder(self.root + folder) else []
        return [*own, *self.below.journal.in_folder(folder)]

    def write(self, path: str, mode: Mode) -> str:
        path = self._prepared(path, follow=mode != "create")
        if self._goes_to_disk(path):
            return path
        if exists(own := self.root + path):
            if mode != "create" and (found := posix.lstat(own)).st_nlink > 1 and stat.S_ISREG(found.st_mode):
                os.replace(
                    shutil.copy2(own, f"{self.root}.{os.getpid()}"), own
                )  # The other name is a real file's.
        else:
            lower = self._lower(path)
            if lower and mode == "create":
                self._require_new(path)
            elif (
                lower and os.path.exists(lower) and not os.path.isfile(lower)
            ):  # A pipe, a device or a folder.
                return lower
            self._make_room(path)
            if lower and mode in ("append", "update"):
                self._copy_up(path, lower)
        self.written[path] = self._round()
        return own

    def lend(self, path: str) -> str:
        if self._goes_to_disk(path := self._prepared(path, follow=True)):
            return path
        os.makedirs(os.path.dirname(self.root + path), exist_ok=True)
        self.written[path] = self._round()
        return self.root + path

    def lent(self, path: str) -> str:
        return self.root + path if exists(self.root + path) else self.read(path)

    def make_folder(self, path: str) -> str:
        if self._goes_to_disk(path := self._prepared(path, follow=False)):
            return path
        if self._lower(path):
            self._require_new(path)
        self._make_room(path)
        self.written[path] = self._round()
        return self.root + path

    def remove(self, path: str, really: Callable[[str], object], kind: str) -> None:
        path = self._prepared(path, follow=False)
        in_layer, lower = exists(own := self.root + path), self._lower(path)
        if kind == "folder" and (in_layer or lower) and self.names(path):
            raise _error(errno.ENOTEMPTY, path)
        if in_layer:
            really(own)
        elif lower and _is_folder(lower) == (kind == "file"):
            raise _error(errno.EISDIR if kind == "file" else errno.ENOTDIR, path)
        elif not lower and not self.below.may_be_removed(path):
            raise _error(errno.ENOENT, path)
        if lower == path and self._is_own(path):
            really(path)
        else:
            self._hide(path, kind != "file", surely=not in_layer)

    def rename(self, source: str, target: str, really: Callable[[str, str], object]) -> None:
        source, target = self._prepared(source, follow=False), self._prepared(target, follow=False)
        found, there = self.read(source, False), self.read(target, False)
        if not exists(found):
            if not self.below.may_be_removed(source):
                raise _error(errno.ENOENT, source)
            return self._hide(source, True, surely=True)
        if found == source and self._is_own(source) and os.path.isdir(os.path.dirname(target)):
            self._take_real(target)
            really(source, target)
            return None
        is_folder = _is_folder(found)
        if source == target:
            return None
        if exists(there) and (_is_folder(there) != is_folder or (is_folder and self.names(target))):
            raise _error(
                errno.EISDIR if not is_folder else errno.ENOTEMPTY if _is_folder(there) else errno.ENOTDIR,
                target,
            )
        self._make_room(target)
        self._take_in(source)
        really(self.root + source, self.root + target)
        self._hide(source, is_folder)
        self._hide(target, True) if is_folder else None
        self.written[target] = self._round()
        return None

    def mirror(self) -> None:
        """Give the layer all of the starting folder, for programs that work there.

        A program would write through a link, so the first names are copied, from the top down.
        """
        if self.flags[MIRRORED]:
            return
        start, names, room = self.scope.start, _MIRRORED_NAMES, _MIRRORED_BYTES
        for folder in [start, *(folder for folder in self.below.hidden if os.path.isdir(self.read(folder)))]:
            os.makedirs(self.root + folder, exist_ok=True)
        for folder in list(scope.upwards(start))[1:]:
            self._link_content(folder)
        waiting = deque([start])
        while waiting:
            for path in self._link_content(waiting.popleft()):
                own, names = self.root + path, names - 1
                with suppress(OSError):  # Rank 0 has just removed it, or it cannot be read.
                    if (
                        os.path.islink(own)
                        and names > 0
                        and self.scope.covers(path)
                        and self.layer.is_placeholder(path)
                    ):
                        found = posix.lstat(lower := self.below.find(path) or path)
                        if stat.S_ISDIR(found.st_mode):
                            os.unlink(own)
                            os.mkdir(own)
                        elif stat.S_ISREG(found.st_mode) and found.st_size <= min(SMALL, room):
                            room -= found.st_size
                            os.unlink(own)
                            self.layer.copy_in(path, lower)
                    waiting += [path] * _is_folder(own)
        self.flags[MIRRORED] = True

    def _link_content(self, folder: str) -> list[str]:
        paths = []
        with suppress(OSError):  # It cannot be listed.
            paths = [f"{folder}/{name}" for name in self.names(folder) if name != scope.ASIDE]
        for path in paths:
            with suppress(FileExistsError):
                os.symlink(path, self.root + path)
        return paths

    def _prepared(self, path: str, follow: bool) -> str:
        """For a change, which must not pass through a link to the real disk."""
        if self.flags[MIRRORED]:
            for top in reversed(list(scope.upwards(path))):
                if os.path.islink(own := self.root + top) and self.layer.is_placeholder(top):
                    os.unlink(own)
                    if os.path.isdir(top) and (top != path or not os.path.islink(top)):
                        os.mkdir(own)
                        for name in self.below.names(top):
                            os.symlink(f"{top}/{name}", f"{own}/{name}")
                    elif os.path.isfile(top):
                        self.layer.copy_in(top, top)
        return self._followed(path, follow) if self.has_links else path

    def _followed(self, path: str, last: bool) -> str:
        """A link in the layer leads to a path of the script's, which may be below it."""
        if not self.has_links:
            return path
        folder, name = (path, "") if last else os.path.split(path)
        return os.path.join(self.meant(os.path.realpath(self.root + folder)), name).rstrip("/") or "/"

    def _lower(self, path: str) -> str | None:
        """A mirror has all that was there. Anything else is from rank 0's programs, unless its journal has it."""
        if (self.alone or path in self.placed) and self._is_own(path):
            return path if exists(path) and not self.below.is_hidden(path) else None
        return self.below.find(path, self._is_mirrored(path) and not scope.is_declared(path))

    def _is_mirrored(self, path: str) -> bool:
        return bool(self.flags[MIRRORED]) and scope.within(path, self.scope.start)

    def _is_own(self, path: str) -> bool:
        """Whether no other rank will change the real path."""
        return (
            self.alone
            or scope.is_declared(path)
            or (path in self.placed and not self.below.journal.find(path))
        )

    def _is_rank_0s(self, path: str) -> bool:
        return self.below.is_new(path) and not scope.is_declared(path)

    def _goes_to_disk(self, path: str) -> bool:
        if not (self._is_own(path) and os.path.isdir(os.path.dirname(path))):
            return False
        self._take_real(path)
        return True

    def _take_real(self, path: str) -> None:
        if exists(own := self.root + path) and not _is_folder(own):
            self.layer.retire(path) if exists(path) else self.layer.put_in_place(path)
        self.below.reveal(path)
        self.placed.add(path)

    def _hide(self, path: str, is_folder: bool, surely: bool = False) -> None:
        if surely or exists(path) or self.below.journal.find(path):
            self.below.hide(path, is_folder)
            self.removed.add(path)

    def _require_new(self, path: str) -> None:
        """It is no error to make what rank 0 has made from the same line."""
        if not self.below.is_new(path):
            raise _error(errno.EEXIST, path)

    def _make_room(self, path: str) -> None:
        folder, _, name = path.rpartition("/")
        if not os.path.isdir(self.root + folder):
            found = self.read(folder)
            if not os.path.isdir(found) and (
                exists(found) or self.below.is_hidden(folder) or not os.path.isdir(folder)
            ):
                errors = (errno.ENOTDIR for top in scope.upwards(folder) if os.path.isfile(self.read(top)))
                raise _error(next(errors, errno.ENOENT), path)
            os.makedirs(self.root + folder, exist_ok=True)
        if (kind := (folder, _kind(name))) not in self._kinds:
            self._kinds.add(kind)
            os.close(os.open(self._marker(*kind), os.O_CREAT))

    def _marker(self, folder: str, kind: str) -> str:
        """An empty file, through which the rank's children learn of its writes too."""
        return f"{self.folder}/{zlib.crc32(os.fsencode(f'{folder}/{kind}'))}"

    def _take_in(self, path: str) -> None:
        """Give the layer all that the rank sees there. A large file shares its space with the real one."""
        found, own = self.read(path, False), self.root + path
        os.makedirs(own if _is_folder(found) else os.path.dirname(own), exist_ok=True)
        if _is_folder(found):
            for name in self.names(path):
                self._take_in(self._prepared(f"{path}/{name}", follow=False))
        elif found != own:
            with suppress(OSError):  # It is on another file system, or rank 0 has just moved it.
                if posix.lstat(found).st_size > SMALL:
                    os.link(found, own)
            if not exists(own):
                self._copy_up(path, found)

    def _copy_up(self, path: str, lower: str) -> None:
        with suppress(FileNotFoundError):
            self.layer.copy_in(path, lower)
        change = self.below.journal.find(path)  # Rank 0 may have begun to change it during the copy.
        if change and lower == path and self.below.is_ahead(change, patient=False) and change.existed:
            if change.image:
                self.layer.copy_in(path, change.image)
            elif change.size is not None:
                os.truncate(self.root + path, change.size)


def _is_folder(path: str) -> bool:
    try:
        return stat.S_ISDIR(posix.lstat(path).st_mode)
    except OSError:
        return False


def _kind(name: str) -> str:
    """Its extension. The digits after a point are none."""
    _, point, extension = name.rpartition(".")
    return extension if point and extension[:1].isalpha() else ""


def _error(number: int, path: str) -> OSError:
    return OSError(number, os.strerror(number), path)
