"""While a loop can save, a signal to end the job only leaves a note, which the ranks act on together."""

import os
import signal
import threading
from typing import Any

_NUMBERS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)


class Signals:
    """Catches the signals that end a job, and holds the latest in `received`."""

    def __init__(self) -> None:
        self.received = 0
        self._pid = os.getpid()
        self._before: dict[int, Any] = {}

    def catch(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for number in _NUMBERS:
                if number != signal.SIGINT or signal.getsignal(number) is not signal.SIG_IGN:
                    self._before[number] = signal.signal(number, self._note)

    def release(self) -> None:
        """A signal that nobody has acted on now gets its usual effect."""
        while self._before:
            number, handler = self._before.popitem()
            if signal.getsignal(number) == self._note:
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
        number, self.received = self.received, 0
        if number:
            signal.raise_signal(number)

    def _note(self, number: int, frame: object) -> None:
        if os.getpid() != self._pid:
            # A forked worker must outlast a signal to the whole group, and still end at `terminate()`.
            if number == signal.SIGTERM:
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)
        elif self.received and number == signal.SIGINT:
            self.received = 0
            raise KeyboardInterrupt
        else:
            self.received = number
