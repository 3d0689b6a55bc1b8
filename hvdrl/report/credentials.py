"""Keeps credentials out of what is recorded or printed."""

import os
import re

_HIDDEN = "***"
_PASSWORD = r"password|passwd|secret"
_KEY = r"token|(?:api|access|secret|private|account)[-_]?key|signature|credentials?"
_SHORTEST = 8  # So that `--eos-token 2` stays what it is.
_VALUE = r"[^\s&;'\"]"
_SECRET_NAME = re.compile(rf"(?i)(?:{_PASSWORD}|{_KEY})$")
_ASSIGNMENTS = [
    re.compile(rf"(?i)((?:--[\w.-]*(?:{names}) +(?!-)|(?:{names})=))(?:'[^']{least}'|{_VALUE}{least})")
    for names, least in [(_PASSWORD, "+"), (_KEY, f"{{{_SHORTEST},}}")]
]


def without_credentials(text: str) -> str:
    """Those in a URI, after a flag such as `--api-key`, or in a variable such as `MLFLOW_TRACKING_TOKEN`."""
    text = re.sub(r"://[^/\s]*@", f"://{_HIDDEN}@", text)
    for name, value in list(os.environ.items()):
        if len(value) >= _SHORTEST and value in text and _SECRET_NAME.search(name):
            text = text.replace(value, _HIDDEN)
    for pattern in _ASSIGNMENTS:
        text = pattern.sub(rf"\1{_HIDDEN}", text)
    return text


def shown_value(name: str, value: str) -> str:
    """For a setting, whose name may say that it is secret."""
    secret = re.search(rf"(?i)(?:{_PASSWORD})$", name) or (
        _SECRET_NAME.search(name) and len(value) >= _SHORTEST
    )
    return _HIDDEN if secret else without_credentials(value)
