"""A script's own `mlflow.*` calls: on rank 0 they share the job's run, and elsewhere they only read."""

import atexit
import io
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from types import ModuleType
from typing import Any

from hvdrl.base.credentials import without_credentials
from hvdrl.base.messages import warn
from hvdrl.base.patches import Patches
from hvdrl.base.state import JobState
from hvdrl.files.scope import untouched
from hvdrl.report.run import Destination, SpooledRun
from hvdrl.report.shadow import Own, Shadow
from hvdrl.report.tracking_store import create_store

_ARTIFACT_WRITERS = "log_artifact log_artifacts _log_artifact_async log_model_artifact log_model_artifacts"


def share_run(patches: Patches, run: SpooledRun, state: JobState) -> None:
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
        mlflow, wanted = sys.modules["mlflow"], state.options.experiment
        outermost = mlflow.active_run() is None
        if wanted and not mlflow.tracking.fluent._active_experiment_id:
            mlflow.set_experiment(wanted)
        opened = original(*args, **kwargs)
        if wanted and (name := mlflow.get_experiment(opened.info.experiment_id).name) != wanted:
            warn(
                f"The script opens its run in the experiment {name!r}, so experiment={wanted!r} has no effect."
            )
        if outermost:
            run.follow()
        return opened

    def log_metric(
        original: Callable[..., Any], client: Any, run_id: str, key: str, value: Any, *a: Any, **k: Any
    ) -> Any:
        result = original(client, run_id, key, value, *a, **k)
        run.claim(run_id, key, value, (a[1] if len(a) > 1 else k.get("step")) or 0)
        return result

    def log_batch(
        original: Callable[..., Any], client: Any, run_id: str, metrics: Any = (), *a: Any, **k: Any
    ) -> Any:
        result = original(client, run_id, metrics, *a, **k)
        for metric in metrics:
            run.claim(run_id, metric.key, metric.value, metric.step)
        return result

    def install(mlflow: ModuleType) -> None:
        service = mlflow.tracking._tracking_service
        run.destination = destination
        patches.wrap_everywhere(mlflow.tracking.fluent, "start_run", start_run)
        patches.wrap_everywhere(service.utils, "_get_store", _whole_store)
        patches.wrap(service.client.TrackingServiceClient, "log_metric", log_metric)
        patches.wrap(service.client.TrackingServiceClient, "log_batch", log_batch)
        patches.wrap(service.client.TrackingServiceClient, "_log_url", _print_links)

    patches.when_imported("mlflow", install)


def is_autologging() -> bool:
    """Whether MLflow itself now records what goes to TensorBoard."""
    mlflow = sys.modules.get("mlflow")
    if mlflow is None or "mlflow.pytorch" not in sys.modules or mlflow.active_run() is None:
        return False
    return not mlflow.utils.autologging_utils.autologging_is_disabled("pytorch")


def _print_links(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    """MLflow's links to a run that has ended hold the address's password."""
    with redirect_stdout(io.StringIO()) as links:
        original(*args, **kwargs)
    print(without_credentials(links.getvalue()), end="")


def _whole_store(
    original: Callable[..., Any], store_uri: str | None = None, *args: Any, **kwargs: Any
) -> Any:
    with untouched():
        create_store(store_uri or sys.modules["mlflow"].get_tracking_uri())
        return original(store_uri, *args, **kwargs)


def keep_status_at_exit(status: str) -> None:
    """MLflow's own exit handler would mark a run that the script left open as FINISHED."""
    mlflow = sys.modules.get("mlflow")
    if mlflow and (failed := mlflow.active_run()):

        def end() -> None:
            if (active := mlflow.active_run()) and active.info.run_id == failed.info.run_id:
                mlflow.end_run(status)

        atexit.register(end)


def shadow_stores(patches: Patches) -> None:
    """On a rank above 0."""
    own = Own()

    def tracking_store(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Shadow:
        def scratch() -> Any:
            return original(f"sqlite:///{own.folder}/mlflow.db", f"{own.folder}/artifacts")

        return Shadow(_whole_store(original, *args, **kwargs), scratch, own)

    def registry_store(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Shadow:
        return Shadow(
            _whole_store(original, *args, **kwargs),
            lambda: original(f"sqlite:///{own.folder}/mlflow.db"),
            own,
        )

    def only_own(original: Callable[..., Any], client: Any, /, *args: Any, **kwargs: Any) -> Any:
        if own.is_named_in(*args[:1], kwargs.get("run_id"), kwargs.get("model_id")):
            return original(client, *args, **kwargs)
        return None

    def install(mlflow: ModuleType) -> None:
        service = mlflow.tracking._tracking_service
        if mlflow.active_run() is None:  # Otherwise the script manages its ranks' runs itself.
            patches.wrap_everywhere(service.utils, "_get_store", tracking_store)
            patches.wrap_everywhere(mlflow.tracking._model_registry.utils, "_get_store", registry_store)
            for name in filter(
                partial(hasattr, service.client.TrackingServiceClient), _ARTIFACT_WRITERS.split()
            ):
                patches.wrap(service.client.TrackingServiceClient, name, only_own)
            patches.on_undo(partial(_forget, mlflow.tracking.fluent, own))

    patches.when_imported("mlflow", install)


def _forget(fluent: Any, own: Own) -> None:
    """MLflow's exit handler would end these runs in the real store."""
    fluent._active_run_stack.get().clear()
    if fluent._active_experiment_id in own.experiments:
        found = fluent.get_experiment_by_name(own.experiments[fluent._active_experiment_id])
        fluent._active_experiment_id = found.experiment_id if found else None
        fluent.MLFLOW_EXPERIMENT_ID.set(found.experiment_id) if found else fluent.MLFLOW_EXPERIMENT_ID.unset()
    own.close()
