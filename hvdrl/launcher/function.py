"""`hvdrl.launch`: runs a function on several ranks, from a script or a notebook."""

import codecs
import io
import linecache
import marshal
import os
import pickle
import selectors
import signal
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import CodeType
from typing import IO, Any, TypeVar

import cloudpickle

from hvdrl.base.credentials import without_credentials
from hvdrl.errors import HvdrlError, RankFailedError, UnsupportedError
from hvdrl.files.scope import untouched
from hvdrl.host import children
from hvdrl.host.placement import placement
from hvdrl.launcher import script as scripts
from hvdrl.launcher.hosts import gpu_count
from hvdrl.launcher.launches import Launcher
from hvdrl.launcher.supervisor import supervise
from hvdrl.options import Options, parse_arguments

T = TypeVar("T")

_CALL, _RESULT, _ERROR = "call.pkl", "result.pkl", "error-"
_FOLDER = "_HVDRL_FUNCTION"
_SUPERVISE = "supervise"


class RankTraceback(Exception):
    """The cause of an exception that `launch` raises: its traceback on the rank."""


def launch(
    function: Callable[..., T],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    np: int | None = None,
    **options: Any,
) -> T:
    """Call the function on `np` new ranks of this host, by default one for each GPU, and return rank 0's result.

    The function, what it refers to and its result travel by cloudpickle. `docs/options.md` lists the options.
    """
    values = parse_arguments(options)
    Options(**values)
    if not callable(function):
        raise TypeError(f"launch() takes a function, not {function!r}. Pass it without calling it.")
    if np is not None and (type(np) is not int or np < 1):
        raise ValueError(f"np={np!r} is not valid. Use a whole number above 0.")
    if placement().size > 1 or _FOLDER in os.environ:
        raise UnsupportedError("launch() starts ranks, and this is one already. Call the function itself.")
    name = getattr(function, "__name__", type(function).__name__)
    arguments = [] if "ipykernel" in sys.modules else sys.argv[1:]
    script = scripts.Script(name, False, arguments, values, os.getcwd())
    with tempfile.TemporaryDirectory(prefix="hvdrl-launch-") as temporary:
        folder = Path(temporary)
        cells = {file: entry for file, entry in linecache.cache.items() if not os.path.exists(file)}
        call = _pickled((function, args, kwargs or {}), f"{name}, its arguments or a global that it uses")
        (folder / _CALL).write_bytes(
            pickle.dumps((sys.path, {k: v for k, v in cells.items() if v[1:]}, call))
        )
        code = _follow(folder, script, np or gpu_count() or 1)
        if code or not (folder / _RESULT).exists():
            raise _error(folder, code)
        result: T = pickle.loads((folder / _RESULT).read_bytes())
        return result


def main() -> int:
    """The entry point of the supervisor, and of each rank."""
    if sys.argv[1:2] == [_SUPERVISE]:
        children.die_with_parent(signal.SIGTERM)
        script, ranks = scripts.Script.inherited(), sys.argv[2]
        if ranks != "1":
            return supervise(script, Launcher(["-np", ranks]), __name__)
        scripts.run_here(script, _run)
    else:
        scripts.main(_run)
    return 0


class _Pickler(cloudpickle.Pickler):
    """Code keeps the name of its file, which cloudpickle drops, so that its source can be found."""

    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, CodeType):
            return marshal.loads, (marshal.dumps(thing),)
        return super().reducer_override(thing)


def _pickled(value: Any, what: str) -> bytes:
    try:
        _Pickler(data := io.BytesIO()).dump(value)
        return data.getvalue()
    except Exception as error:
        raise TypeError(
            f"{what} cannot be sent between processes ({error}). Make and use such objects inside the function."
        ) from error


def _follow(folder: Path, script: scripts.Script, ranks: int) -> int:
    """Output goes through `sys.stdout` and `sys.stderr`, which a notebook shows in the cell."""
    env = {**os.environ, **script.variables(), _FOLDER: str(folder), "PYTHONUNBUFFERED": "1"}
    if "matplotlib_inline" in env.get("MPLBACKEND", ""):
        env["MPLBACKEND"] = "agg"
    command = [*children.python_command(__name__), _SUPERVISE, str(ranks)]
    interrupted, pipe = None, subprocess.PIPE
    with (
        subprocess.Popen(command, env=env, stdout=pipe, stderr=pipe, start_new_session=True) as process,
        selectors.DefaultSelector() as pipes,
    ):
        for source, target in [(process.stdout, sys.stdout), (process.stderr, sys.stderr)]:
            assert source is not None
            pipes.register(
                source, selectors.EVENT_READ, (target, codecs.getincrementaldecoder("utf-8")("replace"))
            )
        while True:
            try:
                if not _copy(pipes) and process.poll() is not None:
                    break
            except KeyboardInterrupt as error:
                interrupted = error
                process.send_signal(signal.SIGINT)
    if interrupted:
        raise interrupted.with_traceback(None)
    return process.returncode


def _copy(pipes: selectors.BaseSelector) -> bool:
    """Returns whether there was anything to read."""
    ready = pipes.select(0.1)
    for key, _ in ready:
        target: IO[str] = key.data[0]
        if data := os.read(key.fd, 1 << 16):
            target.write(key.data[1].decode(data))
            target.flush()
        else:
            pipes.unregister(key.fileobj)
    return bool(ready)


def _error(folder: Path, code: int) -> BaseException:
    """That of the lowest rank which has failed by itself."""
    for path in sorted(folder.glob(f"{_ERROR}*")):
        rank, summary, text, data = pickle.loads(path.read_bytes())
        error: BaseException = HvdrlError(f"Rank {rank} failed: {summary}")
        with suppress(Exception):  # Not every exception survives pickling.
            error = pickle.loads(data)
        error.__cause__ = RankTraceback(f"on rank {rank}\n\n{text}")
        return error
    return HvdrlError(
        f"The ranks ended with code {code}, and gave no result. The last line of output says why."
    )


def _run(script: scripts.Script, rank: int) -> None:
    folder, results = Path(os.environ[_FOLDER]), list[Any]()
    sys.path[:], cells, call = pickle.loads((folder / _CALL).read_bytes())
    linecache.cache.update(cells)  # For tracebacks, and for checkpoints.
    try:
        scripts.run(script, rank, partial(_call, call, results, partial(_keep_error, folder, rank)))
        if rank == 0 and results:
            (folder / _RESULT).write_bytes(_pickled(results[0], f"The result of {script.target}"))
    except Exception as error:
        _keep_error(folder, rank, error)
        raise


def _call(call: bytes, results: list[Any], keep: Callable[[Exception], None], script: scripts.Script) -> None:
    from hvdrl.job import open_jobs
    from hvdrl.sync.walk import function_roots

    try:
        function, args, kwargs = pickle.loads(call)
        open_jobs.current_or_explicit().attach(function_roots(function, args, kwargs), strict=False)
        results.append(function(*args, **kwargs))
    except Exception as error:
        keep(error)  # Now, since ending the job may abort this process.
        raise


def _keep_error(folder: Path, rank: int, error: Exception) -> None:
    if isinstance(error, RankFailedError):
        return
    data = b""
    with suppress(Exception):
        data = cloudpickle.dumps(error)
    summary, text = (
        without_credentials("".join(lines(error)))
        for lines in (traceback.format_exception_only, traceback.format_exception)
    )
    with untouched():
        part = folder / f"part-{rank}"
        part.write_bytes(pickle.dumps((rank, summary.strip(), text, data)))
        part.replace(folder / f"{_ERROR}{rank:06d}")
