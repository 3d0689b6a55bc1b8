"""Keeps credentials out of what is recorded or printed.

An argument, a variable or a setting is judged by its name, and is masked whole. Its value is then also masked wherever
it turns up in text. Only what is left has to be found by pattern.
"""

import functools
import os
import re
import shlex
import sys
from collections.abc import Iterable, Iterator
from urllib.parse import quote

_HIDDEN = "***"
_ALWAYS = re.compile(
    r"(password|passwd|passphrase|secret|_pwd|(api|access|secret|private|account|auth|license|wandb|comet)_?key)$"
)
_IF_LONG = re.compile(r"(token|signature|credentials?|authorization|(^|_)auth)$")
_LONG = 8  # So that `--eos-token 2` stays what it is.
_SHORTEST_IN_TEXT = 6
_COUNT = re.compile(r"(?i)\d{1,3}|true|false|none")  # As in `--forward-pass 2`.
_LIKE_A_KEY = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w+=-]{16,}")  # Unlike that of `--sort-key return`.
_QUOTED = r"""(?:"(?P<a>(?:[^"\\\n]|\\.)*)"|'(?P<b>(?:[^'\\\n]|\\.)*)'"""
_IN_TEXT = [
    re.compile(r"""(?<![\w.-])(?P<name>[\w.-]+)["']?\]?[ \t]*[:=][ \t]*""" + _QUOTED + ")"),
    re.compile(r"""(?<![\w.-])(?P<name>[\w.-]+)["']: *(?P<a>[\w.+-]+)"""),
    re.compile(r"""(?<![\w.-])(?P<name>[\w.-]+)=(?P<a>[^\s&;'"=][^\s&;'"]*)"""),
    re.compile(r"(?<!\S)(?P<name>--[\w.-]+) +" + _QUOTED + r"""|(?P<c>[^\s'"-]\S*))"""),
]
_USER_IN_TEXT = re.compile(r"://([^/\s@]*:\S*|[^/\s]*)@")
_USER_IN_VALUE = re.compile(r"://([^/@:]*:(?P<password>.*)|[^/]*)@")

_seen: set[str] = set()


def is_secret(name: str, value: str) -> bool:
    """By the end of the name, and for doubtful names by the value too."""
    words = re.sub(r"\W+|(?<=[a-z])(?=[A-Z])", "_", name).lower().rstrip("_")
    if not value or value in (_HIDDEN, "None"):
        return False
    if _ALWAYS.search(words):
        return True
    if _IF_LONG.search(words):
        return len(value) >= _LONG
    last = words.rpartition("_")[2]
    return (last == "pass" and not _COUNT.fullmatch(value)) or (
        last == "key" and bool(_LIKE_A_KEY.fullmatch(value))
    )


def shown_value(name: str, value: str) -> str:
    """For a setting, whose name may say that it is secret."""
    if is_secret(name, value):
        _seen.add(value)
        return _HIDDEN
    return without_credentials(value)


def shown_command(words: Iterable[str]) -> str:
    """A command line, as a shell takes it."""
    shown = (
        word.removesuffix(secret) + _HIDDEN if secret else without_credentials(_without_user(word))
        for word, secret in _arguments(words)
    )
    return " ".join(
        word if shlex.quote(word.replace(_HIDDEN, "x"))[0] != "'" else shlex.quote(word) for word in shown
    )


def without_credentials(text: str) -> str:
    """For any text, such as a traceback."""
    known = (
        _given(tuple(sys.argv), tuple(os.environ.items())) | _seen
        if len(text) >= _SHORTEST_IN_TEXT
        else set()
    )
    for secret in sorted(
        (secret for secret in known if len(secret) >= _SHORTEST_IN_TEXT), key=len, reverse=True
    ):
        for form in (secret, repr(secret)[1:-1], quote(secret, safe=""), shlex.quote(secret)[1:-1]):
            text = text.replace(form, _HIDDEN) if len(form) >= len(secret) else text
    text = _USER_IN_TEXT.sub(f"://{_HIDDEN}@", text)
    for pattern in _IN_TEXT:
        text = pattern.sub(_masked, text)
    return text


def _masked(found: re.Match[str]) -> str:
    group = found.lastgroup or 0
    value, (start, end) = found[group], found.span(group)
    secret = is_secret(found["name"], value)
    if secret and found["name"].startswith("--") and found.re is _IN_TEXT[-1]:
        return f"{found['name']} {_HIDDEN}"
    shown = _HIDDEN if secret else found.re.sub(_masked, value)
    return found.string[found.start() : start] + shown + found.string[end : found.end()]


def _without_user(value: str) -> str:
    return _USER_IN_VALUE.sub(f"://{_HIDDEN}@", value)


def _arguments(words: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Each word, with the secret that it ends in, if any."""
    flag = ""
    for word in words:
        name, equals, value = word.partition("=")
        if flag and not word.startswith("--") and is_secret(flag, word):
            yield word, word
        else:
            yield (
                word,
                value if equals and re.fullmatch(r"[\w.+~-]+", name) and is_secret(name, value) else "",
            )
        flag = word if word.startswith("-") and not equals else ""


@functools.lru_cache(maxsize=1)
def _given(words: tuple[str, ...], variables: tuple[tuple[str, str], ...]) -> set[str]:
    found = {value for name, value in variables if is_secret(name, value)}
    found |= {secret for _, secret in _arguments(words)}
    for value in (*words, *(value for _, value in variables)):
        if user := _USER_IN_VALUE.search(value):
            found.add(user["password"] or "")
        if "{" in value:
            pairs = ((pair["name"], pair[pair.lastgroup or 0]) for pair in _IN_TEXT[0].finditer(value))
            found |= {secret for name, secret in pairs if is_secret(name, secret)}
    return found
