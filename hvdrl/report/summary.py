"""The few lines that rank 0 prints when training starts."""

import sys

from hvdrl.base.messages import log


class Summary:
    """Collects lines until the first step, and prints them together."""

    def __init__(self, speaks: bool) -> None:
        self._speaks = speaks
        self._lines: dict[tuple[str, str], None] = {}
        self._shown = False

    def note(self, topic: str, text: str) -> None:
        """Add a line. One that comes after the summary is printed at once; none is printed twice."""
        if (topic, text) not in self._lines:
            log.debug("%s: %s", topic, text)
            self._lines[topic, text] = None
            if self._shown:
                self._print([(topic, text)])

    def say(self, topic: str, text: str) -> None:
        """Print a line at once, since no step may follow."""
        self._print([(topic, text)])

    def conclude(self, lines: dict[str, str]) -> None:
        """A job without a step has not shown its summary, and still has to say where files were kept."""
        unsaid = [] if self._shown else [line for line in self._lines if line[0] == "files"]
        if lines or unsaid:
            self._print([*unsaid, *lines.items()])

    def show(self, first: dict[str, str], last: dict[str, str]) -> None:
        self._shown = True
        self._print([*first.items(), *self._lines, *last.items()])

    def _print(self, lines: list[tuple[str, str]]) -> None:
        if self._speaks:
            text = "".join(f"hvdrl | {topic:<11} {text}\n" for topic, text in lines)
            # A progress bar may have started its line.
            print(f"\n{text}" if "tqdm" in sys.modules else text, end="", file=sys.stderr, flush=True)
