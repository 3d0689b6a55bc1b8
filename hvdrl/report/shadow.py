"""MLflow's stores as a rank above 0 sees them. It reads the real ones, and its writes reach neither.

What the rank creates, such as its run, goes to a throwaway store, so that the script can use and read it as usual.
"""

import inspect
import re
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

_READS = re.compile(
    r"_?(get|search|list|batch_get|query|calculate|supports|validate|flush|end_async|shut_down)"
)
_NEW_EXPERIMENTS = 10**9  # Above the ids of any store.


class Own:
    """What this rank has created."""

    def __init__(self) -> None:
        self.ids: set[str] = set()
        self.experiments: dict[str, str] = {}
        """The name of each one that the real store did not have yet, by a made-up id."""
        self._folder = ""

    @property
    def folder(self) -> str:
        self._folder = self._folder or tempfile.mkdtemp(prefix="hvdrl-mlflow-")
        return self._folder

    def is_named_in(self, *values: Any) -> bool:
        names = (getattr(value, "name", value) for value in values)
        return any(isinstance(name, str) and name in self.ids for name in names)

    def close(self) -> None:
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)


class Shadow:
    """Stands in for a tracking store or a model registry."""

    def __init__(self, real: Any, scratch: Callable[[], Any], own: Own) -> None:
        self._real, self._scratch, self._own = real, scratch, own

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._real, name)
        return partial(self._call, name) if inspect.ismethod(found) else found

    def create_experiment(self, name: str, *args: Any, **kwargs: Any) -> str:
        if found := self._real.get_experiment_by_name(name):
            return str(found.experiment_id)
        made_up = str(_NEW_EXPERIMENTS + len(self._own.experiments))
        self._own.experiments[made_up] = name
        return made_up

    def get_experiment(self, experiment_id: Any) -> Any:
        name = self._own.experiments.get(str(experiment_id))
        return self._real.get_experiment(experiment_id) if name is None else self.get_experiment_by_name(name)

    def get_experiment_by_name(self, name: str) -> Any:
        from mlflow.entities import Experiment

        made_up = next((key for key, known in self._own.experiments.items() if known == name), None)
        found = self._real.get_experiment_by_name(name)
        return found or (made_up and Experiment(made_up, name, self._own.folder, "active"))

    def search_runs(self, experiment_ids: Any, *args: Any, **kwargs: Any) -> Any:
        ids = [
            self.get_experiment(key).experiment_id if key in self._own.experiments else key
            for key in experiment_ids
        ]
        return self._real.search_runs(
            [key for key in ids if key not in self._own.experiments], *args, **kwargs
        )

    def create_run(self, experiment_id: Any, *args: Any, **kwargs: Any) -> Any:
        run = self._scratch().create_run("0", *args, **kwargs)
        self._own.ids.add(run.info.run_id)
        run.info._experiment_id = str(experiment_id)
        return run

    def create_logged_model(self, experiment_id: Any, *args: Any, **kwargs: Any) -> Any:
        model = self._scratch().create_logged_model("0", *args, **kwargs)
        self._own.ids.add(model.model_id)
        return model

    def create_registered_model(self, name: str, *args: Any, **kwargs: Any) -> Any:
        self._own.ids.add(name)
        return self._scratch().create_registered_model(name, *args, **kwargs)

    def create_model_version(self, name: str, *args: Any, **kwargs: Any) -> Any:
        if name not in self._own.ids:
            self.create_registered_model(name)
        return self._scratch().create_model_version(name, *args, **kwargs)

    def _call(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        from mlflow.exceptions import MlflowException
        from mlflow.utils.async_logging.run_operations import RunOperations

        if self._own.is_named_in(*args[:1], *kwargs.values()):
            with suppress(MlflowException):  # Such as a version that only the real registry has.
                return getattr(self._scratch(), method)(*args, **kwargs)
        if _READS.match(method) and not method.startswith("get_or_create"):
            return getattr(self._real, method)(*args, **kwargs)
        if method == "update_run_info":
            return self._real.get_run(args[0] if args else kwargs["run_id"]).info
        return RunOperations([]) if method.endswith("_async") else None
