"""Tells the checkpoints that this user's own jobs have written, by a signature. Only those may hold pickles."""

import hmac
import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path

from hvdrl.errors import CheckpointError


def sign(text: str) -> str:
    """Empty where the user has no home to keep a key in."""
    with suppress(OSError):
        if not (path := _key_file()).exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=path.parent) as file, suppress(FileExistsError):
                file.write(secrets.token_bytes(32))
                file.flush()
                os.link(file.name, path)  # Two jobs may start at once.
        return hmac.digest(path.read_bytes(), text.encode(), "sha256").hex()
    return ""


def is_signed(text: str, signature: str) -> bool:
    """Whether this user's key gives that signature."""
    return bool(signature) and hmac.compare_digest(sign(text), signature)


def refusal(path: str, name: str) -> CheckpointError:
    """For a checkpoint that names this class or function."""
    return CheckpointError(
        f"The checkpoint {path} holds a {name}, and loading that runs code. It was not written with your key, "
        f"{_key_file()}. If you trust whoever wrote it, set trust_checkpoints=True (--trust-checkpoints)."
    )


def _key_file() -> Path:
    return Path(
        os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "hvdrl", "checkpoint-key"
    )
