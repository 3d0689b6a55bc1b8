"""While a loop can save, a signal to end the job only leaves a note, which the ranks act on together."""

import os
import signal
import threading
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

from hvdrl.errors import Terminated

_NUMBERS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
_WHOLE = ("torch.optim", "hvdrl.sync", "hvdrl.comm")  # Code that is not to be left halfway.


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


def raise_on_termination() -> Callable[[], None]:
    """Have SIGTERM and SIGUSR1 end the job as an exception would, so that it can tidy up. Returns the undoing."""
    pid, main = os.getpid(), threading.current_thread() is threading.main_thread()
    numbers = [number for number in _NUMBERS[:2] if main and signal.getsignal(number) is signal.SIG_DFL]
    raised = False

    def stop(number: int, frame: FrameType | None) -> None:
        nonlocal raised
        if os.getpid() != pid:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        elif raised:
            return
        elif any(
            str(each.f_globals.get("__name__")).startswith(_WHOLE) for each, _ in traceback.walk_stack(frame)
        ):
            (again := threading.Timer(0.003, os.kill, (pid, number))).daemon = True
            again.start()
        else:
            raised = True
            raise Terminated(f"{signal.Signals(number).name} ended the job.", number)

    def undo() -> None:
        for number in numbers if not raised else ():  # A second signal must not cut the tidying short.
            if signal.getsignal(number) is stop:
                signal.signal(number, signal.SIG_DFL)

    for number in numbers:
        signal.signal(number, stop)
    return undo
