"""Warnings that put a job's result in doubt. They are given again at its end, where its reader looks."""

from hvdrl.base.messages import warn
from hvdrl.comm.group import Group

_REPEATED = 10


class Findings:
    """All active ranks come to the same finding, and their leader says it."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._said: dict[str, None] = {}

    def say(self, message: str) -> None:
        if self._group.leads and message not in self._said:
            self._said[message] = None
            warn(message)

    def repeat(self) -> None:
        said, self._said = list(self._said), {}
        for message in said[:_REPEATED]:
            warn(f"The job has ended, and this was found while it ran. {message}")
