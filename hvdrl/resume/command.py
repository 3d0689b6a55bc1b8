"""What tells one job from another: the script's name and its arguments."""

import shlex
import sys
from pathlib import Path

from hvdrl.base.credentials import is_command, shown_command, stored_command, without_digest


def command() -> str:
    """To be stored. It holds no secret, and yet differs with each."""
    return stored_command(_words())


def is_this_command(stored: str) -> bool:
    """Whether a checkpoint folder's command is this one, whichever release has stored it."""
    return is_command(stored, _words())


def shown(stored: str) -> str:
    """For a message. Earlier releases masked less."""
    try:
        return shown_command(shlex.split(without_digest(stored)))
    except ValueError:
        return stored.partition(" ")[0]


def _words() -> list[str]:
    """The script's folder is left out, since hosts may mount it anywhere."""
    return [Path(sys.argv[0]).name, *sys.argv[1:]]
