"""Lets a rank that is still working learn, without waiting, that most of the others have finished."""

from hvdrl.comm.lockstep import Lockstep
from hvdrl.comm.transports import Poll, Transport


class Quorum:
    """The ranks exchange row after row on a channel of its own. Each says which stretch of work its rank has ended.

    A rank that works sends one at each look, and one that has finished does so while it waits for a header.
    """

    def __init__(self, lockstep: Lockstep, channel: Transport) -> None:
        self._lockstep = lockstep
        self._channel = channel
        self._poll: Poll | None = None
        self._sent = self._finished = 0
        self._stretch = self._ended = -1

    def begin(self) -> None:
        """All ranks call it between the same two collectives."""
        self._stretch, self._finished = self._lockstep.rounds(), 0

    def finished(self) -> int:
        """How many ranks had finished a moment ago."""
        if self._poll and (rows := self._poll()) is not None:
            self._poll, self._finished = None, rows.count([self._stretch])
        if self._poll is None:
            self._send()
        return self._finished

    def finish(self) -> None:
        """This rank has, and will next wait in a collective."""
        self._ended = self._stretch
        self._lockstep.while_waiting = self.finished

    def close(self, samples: int) -> dict[int, int]:
        """A collective. Returns each rank's samples, and leaves no exchange open."""
        self.finish()
        self._lockstep.any("end a rollout", False)
        self._lockstep.while_waiting = int
        ranks = self._lockstep.gather("count a rollout's samples", (self._sent, samples))
        while len(ranks) == self._lockstep.size and (self._poll or self._sent < max(ranks.values())[0]):
            if self._poll is None:
                self._send()
            elif self._poll() is None:
                self._channel.pause(0.001)
            else:
                self._poll = None
        return {rank: count for rank, (_, count) in ranks.items()}

    def _send(self) -> None:
        self._sent += 1
        self._poll = self._channel.start_rows([self._ended])
