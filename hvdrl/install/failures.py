"""What a failed build's output says about its cause."""

import re

_CAUSES = {
    r"No space left": "The disk is full. Make room, or point TMPDIR and --cache-dir elsewhere.",
    r"Killed signal|virtual memory exhausted": "The compiler ran out of memory. Set MAKEFLAGS=-j1.",
    r"externally-managed|Permission denied": "This Python is not yours to change. Use a virtual environment.",
    r"No matching distribution found for horovod": (
        "pip's index does not offer Horovod's source. Download horovod-0.28.1.tar.gz elsewhere, and give it "
        "with --sdist."
    ),
    r"Python\.h: No such file": "Python's headers are missing. On Debian or Ubuntu they are in python3-dev.",
    r"Could NOT find MPI": "CMake cannot use this MPI. Check that `mpicxx` works, or add --without-mpi.",
    r"Could NOT find NCCL": "NCCL is missing. Set HOROVOD_NCCL_HOME, or add --without-nccl.",
    r"unsupported GNU version": "The CUDA toolkit is older than the compiler. Set CC and CXX to an older GCC.",
    r"is not able to compile a simple test|C\+\+(17|20) or later|requires the language dialect": (
        "The C++ compiler does not work, or is too old for this torch. Set CC and CXX to a recent GCC."
    ),
}


def explain(output: str) -> list[str]:
    """The cause and its fix if it is a known one, then the first errors."""
    causes = [cause for pattern, cause in _CAUSES.items() if re.search(pattern, output)]
    errors = [line.strip()[:300] for line in output.splitlines() if re.search(r"(?i)\berror\b[: ]", line)]
    return [*causes[:1], *errors[:4]]
