"""The git commit of the script."""

import subprocess
from pathlib import Path


def tags(script: str) -> dict[str, str]:
    """None where there is no git or no repository. A module run with `-m` goes by the working directory."""
    folder = Path(script).absolute().parent if Path(script).is_file() else Path()
    status = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=no"]
    try:
        lines = subprocess.run(
            status, cwd=folder, capture_output=True, timeout=5, check=True
        ).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        return {}
    headers = dict(
        line[2:].decode(errors="replace").split(" ", 1) for line in lines if line.startswith(b"# ")
    )
    return {
        "mlflow.source.git.commit": headers["branch.oid"],
        "mlflow.source.git.branch": headers["branch.head"],
        "mlflow.source.git.dirty": str(len(lines) > len(headers)).lower(),
    }
