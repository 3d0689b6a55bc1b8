"""In the writer: the artifacts. They wait their turn, since their store may fail while the one for metrics works."""

import os
import posixpath
from pathlib import Path
from typing import Any

from hvdrl.report.spool import Spool

Upload = list[str]
"""A run, a name in its artifacts, and the local path. With no path, the artifact is removed."""


class Uploads:
    """A queue that is kept in the writer's progress."""

    def __init__(self, spool: Spool, waiting: list[Upload]) -> None:
        self._spool, self._waiting = spool, waiting

    def add(self, run_id: str, name: str, path: str) -> None:
        """It takes the place of one of that name which is still waiting."""
        self._waiting[:] = [other for other in self._waiting if other[:2] != [run_id, name]]
        self._waiting.append([run_id, name, path])

    def add_text(self, run_id: str, name: str, text: str) -> None:
        path = self._spool.make_room() / posixpath.basename(name)
        path.write_text(text, encoding="utf-8", errors="replace")
        self.add(run_id, name, os.path.relpath(path, self._spool.folder))

    def forget(self, run_id: str) -> None:
        self._waiting[:] = [other for other in self._waiting if other[0] != run_id]

    def send_one(self, client: Any) -> None:
        run_id, name, path = self._waiting[0]
        local = Path(os.path.normpath(self._spool.folder / path))
        if not path:
            self._remove(client, run_id, name)
        elif local.is_dir():
            client.log_artifacts(run_id, str(local), name)
        elif local.exists():  # Or else it has vanished with the checkpoint folder.
            client.log_artifact(run_id, str(local), posixpath.dirname(name) or None)
        del self._waiting[0]

    @staticmethod
    def _remove(client: Any, run_id: str, name: str) -> None:
        from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

        if any(found.path == name for found in client.list_artifacts(run_id)):
            where = client.get_run(run_id).info.artifact_uri
            get_artifact_repository(where, tracking_uri=client.tracking_uri).delete_artifacts(name)
