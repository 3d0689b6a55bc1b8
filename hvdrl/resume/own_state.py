"""What a checkpoint holds of the script itself, whoever runs the loop: what it names, its records and its logs."""

from collections.abc import Iterable, Mapping
from typing import Any

from hvdrl.resume import encoding, states
from hvdrl.resume.logs import Logs, Wiped
from hvdrl.resume.records import Records

_RECORDS, _LOGS, _NAMED = "script's records", "script's logs", "script's own "

before_job: dict[str, Any] = {}
"""What the script has named outside any job. It holds for all that follow."""


class OwnState:
    """All of it is optional, so that a script may change between launches."""

    def __init__(self) -> None:
        self.wiped = Wiped()
        self._named = dict(before_job)
        self._found: dict[str, Any] = {}
        self._waiting: dict[str, Any] = {}

    def remember(self, named: Mapping[str, Any]) -> None:
        """Inside a loop that has resumed, they get their state at once."""
        things = _unfolded(named)
        encoding.dumps({path: states.read(thing) for path, thing in things.items()})  # Better to fail now.
        self._named |= named
        for path in things.keys() & self._waiting.keys():
            states.write(things[path], self._waiting.pop(path))

    def begin(self, callbacks: Iterable[Any]) -> None:
        self._found = {_RECORDS: Records(callbacks), _LOGS: Logs(self.wiped)}

    def end(self) -> None:
        self._found, self._waiting, self.wiped.in_loop = {}, {}, False

    def read(self) -> dict[str, Any]:
        found = {path: state for path, thing in self._found.items() if (state := thing.state_dict())}
        return (
            self._waiting
            | found
            | {path: states.read(thing) for path, thing in _unfolded(self._named).items()}
        )

    def write(self, saved: Mapping[str, Any]) -> list[str]:
        """Returns the names of the records."""
        for path, thing in self._found.items():
            thing.load_state_dict(saved.get(path, {}))
        self._waiting = {path: state for path, state in saved.items() if path.startswith(_NAMED)}
        self.remember(self._named)
        return list(dict.fromkeys(self._found[_RECORDS].restored))


def _unfolded(named: Mapping[str, Any]) -> dict[str, Any]:
    return {_NAMED + path: part for name, thing in named.items() for path, part in states.unfold(name, thing)}
