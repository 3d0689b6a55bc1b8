"""Translates between a rank's own steps and those that the script counts in."""

from typing import NamedTuple


class Axis(NamedTuple):
    """A rank takes `own` steps for every `whole` of the script's."""

    whole: int = 1
    own: int = 1

    def to_whole(self, step: int) -> int:
        """How many of the script's steps are done after this many of the rank's."""
        return step * self.whole // self.own

    def to_own(self, step: int) -> int:
        """The fewest steps of the rank's that cover this many of the script's."""
        return -(-step * self.own // self.whole)

    def passed(self, step: int) -> range:
        """The script's steps that this one, counted from 1, stands for."""
        return range(self.to_whole(step - 1) + 1, self.to_whole(step) + 1)
