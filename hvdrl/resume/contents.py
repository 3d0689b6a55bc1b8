"""What one loop's checkpoints hold on one rank: all that it has changed, and the states of what it has named."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from hvdrl.data import streams
from hvdrl.host.workers import Workers
from hvdrl.resume import blocks, format1, kinds, replay, states, variables
from hvdrl.resume.baseline import Baseline, shown
from hvdrl.resume.declared import Declared
from hvdrl.resume.logs import Logs
from hvdrl.resume.replay import Replay, Share
from hvdrl.resume.restoring import Restoring
from hvdrl.resume.saved import Saved
from hvdrl.resume.script import Notes, Script
from hvdrl.resume.variables import Variables


class Named(NamedTuple):
    """All that a loop has been given, by name."""

    things: Mapping[str, Any]
    buffers: Mapping[str, Any]
    extras: Mapping[str, Any]
    leaves: Sequence[Any]
    is_own: bool
    """Whether the loop is the script's own, and not a library's."""


class Outcome(NamedTuple):
    """Of a resume, on one rank."""

    gone: list[str]
    lost: list[Any]
    """The environments whose state could not be taken."""
    notes: Notes
    dropped: int
    """Transitions that had no room."""


class Contents:
    """Building one takes the baseline."""

    def __init__(self, named: Named, declared: Declared, workers: Workers, logs: Logs) -> None:
        self.logs = logs
        remembered = {format1.REMEMBERED + name: thing for name, thing in declared.remembered.items()}
        self.things, self._optional = _unfolded(named.things), _unfolded(remembered) | dict(named.extras)
        self.buffers = dict(named.buffers)
        kinds_of_replay = tuple(declared.replays) if named.is_own else ()
        owners = {id(thing.owner) for thing in self.buffers.values() if hasattr(thing, "owner")}
        self._scopes = variables.running(named.is_own)
        self.base = Baseline(
            [named.things, named.extras, declared.remembered, self._scopes],
            lambda thing: id(thing) in owners or issubclass(type(thing), kinds_of_replay),
            [*declared.forgotten, *named.leaves],
        )
        for node in (node for node in self.base.stopped if id(node.thing) not in owners):
            make = next(make for kind, make in declared.replays.items() if isinstance(node.thing, kind))
            self.buffers[shown(node.path())] = make(node.thing)
        self.base.excused |= {id(thing) for thing in self._speakers(self.things | self._optional).values()}
        self.script = Script(self.base, workers)

    def rehearse(self, with_buffers: bool) -> None:
        """Raise if there is state that cannot be saved."""
        self.script.rehearse()
        self._detached(
            self._speakers(self.things | self._optional) | (self.buffers if with_buffers else {}), None
        )

    def read(
        self, wanted: blocks.Wanted, counters: Mapping[str, Any], notes: Notes, with_buffers: bool
    ) -> dict[str, Any]:
        """The rank's file."""
        return {
            "streams": self.script.detach("the streams", streams.Globals.read().as_stored(), wanted),
            "script": self.script.read(wanted, notes),
            "states": self._detached(self._speakers(self.things), wanted),
            "counters": self._detached({**counters, **self._speakers(self._optional)}, wanted),
            "buffers": self._detached(self.buffers, wanted) if with_buffers else {},
            "files": self._detached({"logs": self.logs}, wanted),
        }

    def misfits(self, saved: Saved) -> Iterator[str]:
        return (
            iter(())
            if saved.format == 1
            else Restoring(self.base, saved.own["script"], saved.source).misfits()
        )

    def write_script(self, saved: Saved, rank: int, size: int, callbacks: list[Any]) -> Outcome:
        """The script's variables, all that they lead to, and its files."""
        fork_as = rank if rank >= saved.ranks else None
        if saved.format == 1:
            return self._write_records(saved, callbacks)
        stored = saved.own["script"]
        restoring = Restoring(self.base, stored, saved.source)
        lost = self.script.write(restoring, stored, saved.source, fork_as)
        files = saved.state(saved.own["files"]["logs"]) if fork_as is None else NO_FILES
        self.logs.load_state_dict(files)
        dropped = self._deal_queues(saved, restoring, rank, size) if saved.ranks != size else 0
        return Outcome(
            restoring.gone,
            lost,
            {name: restoring.things(own) for name, own in stored["notes"].items()},
            dropped,
        )

    def write_named(self, saved: Saved, rank: int, size: int, counters: Mapping[str, Any]) -> int:
        """The things that say what their state is. Returns how many transitions had no room."""
        is_old = saved.format == 1
        saved.write(self.things if is_old else self._speakers(self.things), "states", self.base)
        optional = self._optional if is_old else self._speakers(self._optional)
        saved.write({**counters, **optional}, "counters", self.base)
        dealt = {} if is_old or saved.ranks == size else self._replays(saved)
        saved.write(
            {name: own for name, own in self.buffers.items() if name not in dealt}, "buffers", self.base
        )
        parts = replay.sources(rank, size, saved.ranks) if dealt else []
        sources = [(saved.of_rank(old)["buffers"], start, end) for old, start, end in parts]
        dropped = sum(
            buffer.deal(
                [Share(saved.state(stored[name], self.base), start, end) for stored, start, end in sources]
            )
            for name, buffer in dealt.items()
        )
        streams.Globals.from_stored(saved.state(saved.own["streams"])).write()
        if rank >= saved.ranks:
            streams.fork_globals(rank)
            for thing in (
                thing for thing in self.things.values() if is_old and isinstance(thing, kinds.STREAMS)
            ):
                streams.fork(streams.of(thing), rank)
        return dropped

    def _replays(self, saved: Saved) -> dict[str, Replay]:
        """Those to deal out. One that all ranks had alike is a dataset, and stays whole."""
        found = {
            n: own for n, own in self.buffers.items() if isinstance(own, Replay) and n in saved.own["buffers"]
        }
        if not found:
            return {}
        first, last = (saved.of_rank(rank)["buffers"] for rank in (0, saved.ranks - 1))
        return {name: own for name, own in found.items() if saved.ranks == 1 or first[name] != last[name]}

    def _deal_queues(self, saved: Saved, own: Restoring, rank: int, size: int) -> int:
        queues = {
            key: queue for key, (queue, items) in own.queues().items() if replay.holds_transitions(items)
        }
        sources = [
            (Restoring(self.base, saved.of_rank(old)["script"], saved.source).queues(), start, end)
            for old, start, end in (replay.sources(rank, size, saved.ranks) if queues else ())
        ]
        return sum(
            replay.deal_queue(
                queue, [Share(found[key][1], *part) for found, *part in sources if key in found]
            )
            for key, queue in queues.items()
        )

    def _write_records(self, saved: Saved, callbacks: list[Any]) -> Outcome:
        counters = saved.own["counters"]
        scopes = {
            name: own if isinstance(own, Variables) else Variables(own) for name, own in self._scopes.items()
        }
        gone = format1.write_records(counters.get(format1.RECORDS, {}), scopes, callbacks)
        logs = {name: np.frombuffer(data, np.uint8) for name, data in counters.get(format1.LOGS, {}).items()}
        self.logs.load_state_dict(NO_FILES | {"logs": logs})
        return Outcome(gone, [], {}, 0)

    def _detached(self, things: Mapping[str, Any], wanted: blocks.Wanted | None) -> dict[str, Any]:
        return {name: self.script.detach(name, thing.state_dict(), wanted) for name, thing in things.items()}

    @staticmethod
    def _speakers(things: Mapping[str, Any]) -> dict[str, Any]:
        return {name: thing for name, thing in things.items() if states.speaks_for_itself(thing)}


NO_FILES: dict[str, Any] = {"logs": {}, "replaced": []}


def _unfolded(named: Mapping[str, Any]) -> dict[str, Any]:
    return dict(pair for name, thing in named.items() for pair in states.unfold(name, thing))
