"""Keeps credentials out of what is recorded or printed.

An argument, a variable or a setting is judged by its name, and is masked whole. Its value is then also masked wherever
it turns up in text. Only what is left has to be found by pattern. Masked text never tells two things apart: a digest
of the real values does.
"""

import functools
import hashlib
import json
import os
import re
import shlex
import sys
from collections.abc import Iterable, Iterator, Sequence
from urllib.parse import quote, unquote

HIDDEN = "***"
_ALWAYS = re.compile(
    r"(password|passwd|passphrase|secret|(^|_)pwd|(api|access|secret|private|account|auth|license|wandb|comet)_?key"
    r"|(^|_)(app|aws|client|encryption|master|openai|signing|subscription)_key)$"
)
_IF_LONG = re.compile(r"(token|signature|credentials?|authorization|(^|_)(auth|cookie))$")
_ORDINARY = re.compile(
    r"(^|_)((pad|padding|[bes]os|unk|sep|cls|mask|start|end|stop|special|action|state)_token"
    r"|(env|dataset|task|obs|observation|sort|metric)_key)$"
)
_LONG, _LONG_KEY = 8, 16
_SHORTEST_IN_TEXT = 6
_NUMBER = re.compile(r"[+-]?((0|[1-9][\d_]*)(\.\d*)?|\.\d+)([eE][+-]?\d+)?")
_NOTHING = re.compile(r"(?i)|true|false|none|\*\*\*([0-9a-f]{8})?")
_QUOTED = r"""(?:"(?P<a>(?:[^"\\\n]|\\.)*)"|'(?P<b>(?:[^'\\\n]|\\.)*)'"""
_FLAG_IN_TEXT = re.compile(r"(?<!\S)(?P<name>--[\w.-]+) +" + _QUOTED + r"""|(?P<c>[^\s'"-]\S*))""")
_IN_TEXT = [
    re.compile(r"""(?<![\w.-])(?P<name>[\w.-]+)["']?\]?[ \t]*[:=][ \t]*""" + _QUOTED + ")"),
    re.compile(r"""(?<![\w.-])(?P<name>[\w.-]+)["']: *(?P<a>[\w.+-]+)"""),
    re.compile(r"""(?<![\w.-])(?P<name>[\w.-]+)=(?P<a>\{[^}\n]*\}|[^\s&;'"=][^\s&;'"]*)"""),
    re.compile(r"""(?<![\w.-])(?P<name>\w+(?:-\w+)+|(?i:cookie|password)): *(?P<a>[^\s,;'"]+)"""),
    _FLAG_IN_TEXT,
]
_SCHEME = re.compile(
    r"""(?i:authorization["']?[ \t]*[:=][ \t]*(?:(?:bearer|basic|token|digest) +)?|\bbearer +(?=\S*\d|\S{16}))"""
    r"""(?P<a>[\w.~+/=*-]+)"""
)
_USER_IN_TEXT = re.compile(r"://([^/\s@]*:\S*|[^/\s]*)@")
_USER_IN_VALUE = re.compile(r"://([^/@:]*:(?P<password>.*)|[^/]*)@")
_DIGEST = re.compile(r" #[0-9a-f]{32}$")

_seen: set[str] = set()


def is_secret(name: str, value: str) -> bool:
    """By the end of the name, and for doubtful names by the value too."""
    words = re.sub(r"\W+|(?<=[a-z])(?=[A-Z])", "_", name).lower().rstrip("_")
    if _NOTHING.fullmatch(value) or (name == "PWD" and value.startswith("/")):
        return False
    if _ALWAYS.search(words):
        return True
    if _NUMBER.fullmatch(value) or _ORDINARY.search(words):
        return False
    if _IF_LONG.search(words):
        return len(value) >= _LONG and value[0] not in "<["
    last = words.rpartition("_")[2]
    return last in ("pass", "sig") or (last == "key" and _looks_random(value))


def shown_value(name: str, value: str) -> str:
    """For a setting, whose name may say that it is secret."""
    if is_secret(name, value):
        _seen.add(value)
        return HIDDEN
    return without_credentials(_without_user(value) if value.split() == [value] else value)


def distinct_value(name: str, value: str) -> str:
    """As `shown_value`, but different values never look alike."""
    _seen.update(_inside(value))
    shown = shown_value(name, _without_user(value))
    return value if shown == value else HIDDEN + _digest(name, value)[:8]


def shown_command(words: Iterable[str]) -> str:
    """A command line, as a shell takes it."""
    shown = (
        word.removesuffix(secret) + HIDDEN if secret else without_credentials(_without_user(word))
        for word, secret in _arguments(words)
    )
    return " ".join(
        word if shlex.quote(word.replace(HIDDEN, "x"))[0] != "'" else shlex.quote(word) for word in shown
    )


def stored_command(words: Sequence[str]) -> str:
    """As `shown_command`. If something is masked, a digest of the real words follows as a comment."""
    shown = shown_command(words)
    return f"{shown} #{_digest(*words)}" if HIDDEN in shown else shown


def is_command(stored: str, words: Sequence[str]) -> bool:
    """Earlier releases stored no digest, so what they masked may have been anything."""
    if found := _DIGEST.search(stored):
        return found[0] == f" #{_digest(*words)}"
    try:
        kept = shlex.split(stored)
    except ValueError:
        return could_be(stored, shlex.join(words))
    return len(kept) == len(words) and all(map(could_be, kept, words))


def without_digest(stored: str) -> str:
    """Of a stored command."""
    return _DIGEST.sub("", stored)


def could_be(masked: str, text: str) -> bool:
    """Whether the text differs only where the other is masked."""
    return bool(re.fullmatch(".*".join(map(re.escape, masked.split(HIDDEN))), text, re.DOTALL))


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
            text = text.replace(form, HIDDEN) if len(form) >= len(secret) else text
    text = _USER_IN_TEXT.sub(f"://{HIDDEN}@", text)
    text = _SCHEME.sub(lambda found: found[0].removesuffix(found["a"]) + HIDDEN, text)
    for pattern in _IN_TEXT:
        text = pattern.sub(_masked, text)
    return text


def _looks_random(value: str) -> bool:
    """Unlike `walker2d-medium-v2`, which is mostly words."""
    in_words = sum(map(len, re.findall(r"[A-Za-z][a-z]{3,}", value)))
    is_hex = re.fullmatch(r"[\da-f-]+", value)
    fits = len(value) >= _LONG_KEY and re.fullmatch(r"(?=.*[A-Za-z])[\w+/=-]+", value)
    return bool(fits and (is_hex or in_words < len(value) / 2))


@functools.cache
def _digest(*words: str) -> str:
    """A slow one, since it is shown, and a password must not be found by trying."""
    return hashlib.scrypt(json.dumps(words).encode(), salt=b"hvdrl", n=1 << 14, r=8, p=1, dklen=16).hex()


def _masked(found: re.Match[str]) -> str:
    group = found.lastgroup or 0
    value, (start, end) = found[group], found.span(group)
    secret = is_secret(found["name"], value)
    if secret and found.re is _FLAG_IN_TEXT:
        return f"{found['name']} {HIDDEN}"
    shown = HIDDEN if secret else found.re.sub(_masked, value)
    return found.string[found.start() : start] + shown + found.string[end : found.end()]


def _without_user(value: str) -> str:
    return _USER_IN_VALUE.sub(f"://{HIDDEN}@", value)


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


def _inside(value: str) -> Iterator[str]:
    """The secrets in an address, a header, a connection string or JSON."""
    if (user := _USER_IN_VALUE.search(value)) and user["password"]:
        yield from (user["password"], unquote(user["password"]))
    yield from (found["a"] for found in _SCHEME.finditer(value))
    for found in (found for pattern in _IN_TEXT for found in pattern.finditer(value)):
        inner = found[found.lastgroup or 0]
        yield from [inner] if is_secret(found["name"], inner) else _inside(inner)


@functools.lru_cache(maxsize=1)
def _given(words: tuple[str, ...], variables: tuple[tuple[str, str], ...]) -> set[str]:
    found = {value for name, value in variables if is_secret(name, value)}
    found |= {secret for _, secret in _arguments(words)}
    return found | {secret for value in (*words, *dict(variables).values()) for secret in _inside(value)}
