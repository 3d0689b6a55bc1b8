"""What tells one job from another: the script's name and its arguments."""

import os
import re
import shlex
import sys
from pathlib import Path

from hvdrl.base.credentials import shown_command

_PASSWORD = r"password|passwd|secret"
_KEY = r"token|(?:api|access|secret|private|account)[-_]?key|signature|credentials?"


def command() -> str:
    """The script's folder is left out, since hosts may mount it anywhere."""
    return shown_command(_words())


def is_this_command(stored: str) -> bool:
    """Whether a checkpoint folder's command is this one, masked as now or as in format 1's first release."""
    return stored in (command(), _as_first_released())


def shown(stored: str) -> str:
    """For a message. The first release masked less."""
    try:
        return shown_command(shlex.split(stored))
    except ValueError:
        return stored.partition(" ")[0]


def _words() -> list[str]:
    return [Path(sys.argv[0]).name, *sys.argv[1:]]


def _as_first_released() -> str:
    text = re.sub(r"://[^/\s]*@", "://***@", shlex.join(_words()))
    for name, value in list(os.environ.items()):
        if len(value) >= 8 and re.search(rf"(?i)(?:{_PASSWORD}|{_KEY})$", name):
            text = text.replace(value, "***")
    for names, least in [(_PASSWORD, "+"), (_KEY, "{8,}")]:
        flag = rf"(?i)((?:--[\w.-]*(?:{names}) +(?!-)|(?:{names})=))"
        text = re.sub(rf"""{flag}(?:'[^']{least}'|[^\s&;'"]{least})""", r"\1***", text)
    return text
