"""Checks that the ranks run one program. hvdrl's guesses can miss, and equal weights would not show it."""

from collections.abc import Callable, Mapping
from typing import Any

from hvdrl.base.objects import attributes
from hvdrl.base.state import JobState
from hvdrl.comm.group import Group
from hvdrl.data.overlap import Overlaps
from hvdrl.report.findings import Findings
from hvdrl.sync import local
from hvdrl.sync.agents import Agents
from hvdrl.sync.breaks import Breaks
from hvdrl.sync.sameness import Sameness
from hvdrl.sync.walk import script_variables


class Audit:
    """Compares settings, data, gradients and loops. Its methods are collectives."""

    def __init__(
        self, group: Group, state: JobState, is_local: Callable[[Any], bool], automatic: bool
    ) -> None:
        """A job that is not `automatic` does not look at the script, and compares only gradients."""
        self.findings = Findings(group)
        say = self.findings.say
        self.sameness = Sameness(group, state, say, automatic)
        self.overlaps = Overlaps(group, state, say, local.holds)
        self.breaks = Breaks(group, say)
        self._agents = Agents(group, say, is_local)
        self._group = group
        self._automatic = automatic
        self._is_new = True

    def note_parting(self, anew: bool) -> None:
        """Not a collective."""
        if anew:
            self._is_new = True
            self._agents.forget_reported()
            self.overlaps.restart()

    def attached(self, things: Mapping[str, Any]) -> None:
        """An adapter or the script has named what is about to be trained."""
        self._agents.learn(things)
        self._agents.compare()

    def first_step(self, things: Mapping[str, Any]) -> None:
        """Of each optimizer."""
        if not self._automatic:
            return
        self._agents.learn(things)
        self.breaks.look()
        if self._group.any("compare the settings", self._is_new):
            self._is_new = False
            self._agents.compare()
            variables = script_variables()
            owners = {name: variables[name] for name in ("self", "agent", "trainer") if name in variables}
            inner = {
                f"{name}.{key}": value for name, owner in owners.items() for key, value in attributes(owner)
            }
            self.overlaps.compare_variables(variables | inner)

    def checked(self) -> None:
        """At each replica check."""
        if self._automatic:
            self._agents.compare()
            self.breaks.compare()
        self.sameness.compare()

    def explain_rates(self) -> bool:
        """Whether learning rates differ because the ranks are in different iterations."""
        self.breaks.compare()
        return self.breaks.found
