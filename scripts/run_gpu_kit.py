"""Proves the GPU route on this host, from the kit alone. It needs only the standard library, and no make."""

import argparse
import atexit
import os
import re
import shlex
import shutil
import signal
import site
import subprocess
import sys
import sysconfig
import tempfile
import time
import venv
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
KIT, VENV = ROOT / ".gpu-kit", ROOT / ".venv-gpu"
STEP_SECONDS = 520
GOAL = -200
DESCRIBE = """
import os, platform, torch
gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
print(f"{len(gpus)} GPU(s) {sorted(set(gpus))}, {len(os.sched_getaffinity(0))} cores")
print(f"Python {platform.python_version()}, torch {torch.__version__}")
if gpus:
    print("NCCL", ".".join(map(str, torch.cuda.nccl.version())))
    print("compute capability {}{}".format(*torch.cuda.get_device_capability()))
"""


class StepFailed(Exception):
    pass


class Runner:
    """Runs commands in the kit's environment, and copies all that they print to the results file."""

    def __init__(self, results: Path, rehearsal: bool) -> None:
        self.rehearsal = rehearsal
        self.deadline = 0.0
        self._results = results
        self.env = os.environ | {
            "PATH": os.pathsep.join([str(VENV / "bin"), sysconfig.get_path("scripts"), os.environ["PATH"]]),
            # For a cached Horovod wheel, which may have been built in another folder.
            "LD_LIBRARY_PATH": os.pathsep.join(
                filter(None, [str(VENV / "lib"), os.getenv("LD_LIBRARY_PATH")])
            ),
            "PIP_NO_INDEX": "1",
            "PIP_FIND_LINKS": (KIT / "wheels").as_uri(),
            "PYTHONUNBUFFERED": "1",
            "MLFLOW_DISABLE_TELEMETRY": "true",
            "NCCL_SOCKET_IFNAME": "lo",
            "GLOO_SOCKET_IFNAME": "lo",
            "NCCL_IB_DISABLE": "1",
        }
        if rehearsal:
            self.env["PATH"] = without_make(self.env["PATH"])

    def write(self, text: str) -> None:
        print(text, end="", flush=True)
        with self._results.open("a", encoding="utf-8") as file:
            file.write(text)

    def run(self, *words: object, folder: Path = ROOT) -> str:
        left = max(1, round(self.deadline - time.monotonic()))
        command = ["timeout", "--kill-after=10", str(left), *map(str, words)]
        self.write(f"$ {shlex.join(command[3:]).splitlines()[0].replace(f'{ROOT}/', '')}\n")
        lines = []
        with subprocess.Popen(
            command, cwd=folder, env=self.env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        ) as process:
            for raw in process.stdout or ():
                lines.append(raw.decode(errors="replace").rstrip().rpartition("\r")[2] + "\n")
                self.write(lines[-1])
        if process.returncode in (124, 128 + signal.SIGKILL, -signal.SIGKILL):
            raise StepFailed(f"stopped after {STEP_SECONDS} s, or killed")
        if process.returncode:
            raise StepFailed(f"exit code {process.returncode}")
        return "".join(lines)


def without_make(path: str) -> str:
    """A PATH with all the other programs of this one, as a GPU host may have it."""
    folder = Path(tempfile.mkdtemp(prefix="hvdrl-path-"))
    atexit.register(shutil.rmtree, folder)
    folders = []
    for number, entry in enumerate(map(Path, path.split(os.pathsep))):
        folders.append(folder / str(number) if (entry / "make").exists() else entry)
        if folders[-1] != entry:
            folders[-1].mkdir()
            for program in entry.iterdir():
                if program.name not in ("make", "gmake"):
                    (folders[-1] / program.name).symlink_to(program)
    return os.pathsep.join(map(str, folders))


def build(runner: Runner) -> None:
    """An environment on top of the host's, with the kit's wheels and Horovod."""
    found = re.search(r"compute capability (\d+)", runner.run(sys.executable, "-c", DESCRIBE))
    if not found and not runner.rehearsal:
        raise StepFailed("torch sees no GPU. To try the kit on CPUs, run make rehearse-gpu-kit")
    runner.env.setdefault("HOROVOD_BUILD_CUDA_CC_LIST", found[1] if found else "90")
    if not (VENV / ".ready").exists() or (VENV / ".ready").stat().st_mtime < (KIT / "wheels").stat().st_mtime:
        venv.create(VENV, clear=True, symlinks=True)
        lines = [f"import site; site.addsitedir({folder!r})\n" for folder in site.getsitepackages()]
        (next(VENV.glob("lib/python*/site-packages")) / "host.pth").write_text("".join(lines))
        pip = [
            "python",
            "-m",
            "pip",
            "install",
            "-q",
            "--no-deps",
            "--no-build-isolation",
            "--ignore-installed",
        ]
        runner.run(*pip, "-r", ROOT / "requirements/gpu-kit.txt")
        runner.run(*pip, "-e", ROOT)
        (VENV / ".ready").touch()
    runner.run(
        "hvdrl", "install-horovod", "--sdist", *KIT.glob("horovod-*.tar.gz"), "--cache-dir", KIT / "cache"
    )


def tests(runner: Runner) -> None:
    arguments = shlex.split(os.environ.get("ARGS", ""))
    runner.run("python", "-m", "pytest", "tests/gpu", "-q", "--tb=short", "--durations=5", *arguments)


def demo(runner: Runner) -> None:
    script = ROOT / "examples/d3rlpy_pendulum.py"
    for transport in ("horovod", "nccl"):
        with tempfile.TemporaryDirectory() as folder:
            flags = ["-np", 2, "--share-gpus", "--transport", transport]
            output = runner.run("hvdrl", "run", *flags, script, folder=Path(folder))
        if warning := re.search("HvdrlWarning: .*", output):
            raise StepFailed(warning[0])
        reached = float(re.findall(r"mean return: (\S+)", output)[-1])
        if not reached >= GOAL:
            raise StepFailed(f"CQL reached {reached} over {transport}, and should reach {GOAL}")


def scaling(runner: Runner) -> None:
    runner.run("hvdrl", "bench", "scaling", "--rounds", 2 if runner.rehearsal else 10)


def large(runner: Runner) -> None:
    """Only the first table in a rehearsal, since two cores need a quarter of an hour for all four."""
    first = "from hvdrl.benchmarks import large; large.compare('pixels', False, 2, 1)"
    runner.run(
        *(["python", "-c", first] if runner.rehearsal else ["hvdrl", "bench", "large", "--rounds", "4"])
    )


def prefetch(runner: Runner) -> None:
    runner.run("hvdrl", "bench", "prefetch", "--rounds", 2 if runner.rehearsal else 10)


STEPS: dict[str, Callable[[Runner], None]] = {
    s.__name__: s for s in (build, tests, demo, scaling, large, prefetch)
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "steps", nargs="*", help=f"of {', '.join(STEPS)}; all unless named, and always the first"
    )
    parser.add_argument("--results", type=Path, default=KIT / "results.md")
    parser.add_argument("--rehearsal", action="store_true", help="go on without a GPU")
    given = parser.parse_args()
    if unknown := set(given.steps) - set(STEPS):
        parser.error(f"there is no step {min(unknown)!r}. The steps are: {', '.join(STEPS)}")
    if not (KIT / "wheels").is_dir():
        parser.error(f"{KIT} is missing. Run make gpu-kit where there is a network, and copy the folder here")
    if sys.version_info[:2] != (3, 12):
        parser.error(
            "the kit's wheels are for Python 3.12. Use one that has torch, or name it: make test-gpu PYTHON=..."
        )
    runner, verdicts = Runner(given.results, given.rehearsal), {}
    runner.write(f"# {'Rehearsal' if given.rehearsal else 'GPU run'} of {time.strftime('%Y-%m-%d %H:%M')}\n")
    for name in dict.fromkeys(["build", *(given.steps or STEPS)]):
        runner.write(f"\n## {name}\n\n```\n")
        start = time.monotonic()
        runner.deadline = start + STEP_SECONDS
        try:
            STEPS[name](runner)
            verdicts[name] = "passed"
        except StepFailed as error:
            verdicts[name] = f"FAILED: {error}"
        runner.write(f"```\n\n{verdicts[name]}, in {time.monotonic() - start:.0f} s\n")
        if verdicts["build"] != "passed":
            break
    runner.write(
        "\n## Summary\n\n" + "".join(f"- {name}: {text}\n" for name, text in verdicts.items()) + "\n"
    )
    return int(set(verdicts.values()) != {"passed"})


if __name__ == "__main__":
    sys.exit(main())
