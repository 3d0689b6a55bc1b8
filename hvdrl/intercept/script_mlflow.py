"""A script's own `mlflow.*` calls: on rank 0 they share the job's run, and elsewhere they leave no trace."""

import atexit
import shutil
import sys
import tempfile
from collections.abc import Callable
from types import ModuleType
from typing import Any

from hvdrl.base.patches import Patches
from hvdrl.report.run import Destination, SpooledRun


def share_run(patches: Patches, run: SpooledRun) -> None:
    """Have the job record into the run that the script opens, on the server that the script chose."""

    def destination() -> Destination:
        mlflow = sys.modules["mlflow"]
        found = Destination.from_environment()
        active = mlflow.active_run()
        if active or mlflow.is_tracking_uri_set():
            found = found._replace(uri=mlflow.get_tracking_uri())
        if experiment := mlflow.tracking.fluent._active_experiment_id:
            found = found._replace(experiment_id=experiment, experiment_name=None)
        return found._replace(run_id=active.info.run_id) if active else found

    def start_run(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        outermost = sys.modules["mlflow"].active_run() is None
        opened = original(*args, **kwargs)
        if outermost:
            run.follow()
        return opened

    def get_store(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        run.wait_for_store()
        return original(*args, **kwargs)

    def install(mlflow: ModuleType) -> None:
        run.destination = destination
        patches.wrap_everywhere(mlflow.tracking.fluent, "start_run", start_run)
        patches.wrap_everywhere(mlflow.tracking._tracking_service.utils, "_get_store", get_store)

    patches.when_imported("mlflow", install)


def keep_status_at_exit(status: str) -> None:
    """MLflow's own exit handler would mark a run that the script left open as FINISHED."""
    mlflow = sys.modules.get("mlflow")
    if mlflow and (failed := mlflow.active_run()):

        def end() -> None:
            if (active := mlflow.active_run()) and active.info.run_id == failed.info.run_id:
                mlflow.end_run(status)

        atexit.register(end)


def use_scratch_store(patches: Patches) -> None:
    """A real, throwaway store, so that whatever the script does with the results still works."""
    folders: list[str] = []

    def scratch() -> str:
        if not folders:
            folders.append(tempfile.mkdtemp(prefix="hvdrl-mlflow-"))
        return folders[0]

    def tracking_store(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return original(f"sqlite:///{scratch()}/mlflow.db", f"{scratch()}/artifacts")

    def registry_store(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return original(f"sqlite:///{scratch()}/mlflow.db")

    def start_run(
        original: Callable[..., Any], run_id: Any = None, experiment_id: Any = None, *a: Any, **k: Any
    ) -> Any:
        k.pop("parent_run_id", None)  # The real store's ids mean nothing in this one.
        return original(None, None, *a, **k)

    def install(mlflow: ModuleType) -> None:
        fluent = mlflow.tracking.fluent
        opened_before = mlflow.active_run()

        def discard() -> None:
            stack = fluent._active_run_stack.get()
            stack[:] = [run for run in stack if run is opened_before]
            for folder in folders:
                shutil.rmtree(folder, ignore_errors=True)

        if opened_before is None:  # Otherwise the script manages its ranks' runs itself.
            patches.wrap_everywhere(mlflow.tracking._tracking_service.utils, "_get_store", tracking_store)
            patches.wrap_everywhere(mlflow.tracking._model_registry.utils, "_get_store", registry_store)
            patches.wrap_everywhere(fluent, "start_run", start_run)
            patches.replace(fluent, "_active_experiment_id", None)
            patches.replace(fluent, "_get_experiment_id_from_env", lambda: None)
            patches.replace(fluent, "MLFLOW_RUN_ID", type(fluent.MLFLOW_RUN_ID)("_HVDRL_NO_RUN", str, None))
            patches.on_undo(discard)

    patches.when_imported("mlflow", install)
