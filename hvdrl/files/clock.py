"""Finds the time of day in a file's name."""

import re
import time
from collections.abc import Collection

_NEAR = 300  # Seconds between the making of a name and the start of the process, or the making of the file.
_EPOCH = re.compile(r"(?<!\d)(\d{10})(?:[._]?\d{1,9})?(?!\d)")
_TIME = re.compile(r"(?=((\d\d)([-_:.h]?)(\d\d)(?:[-_:.m]?([0-5]\d)(?:s?[-_:.,]?\d{3,9})?)?)(?!\d))")
_DATE_BEFORE = re.compile(r"(\d\d[-_.]?\d\d|[A-Za-z]{3}[-_]?\d\d)[-_.T ]{0,2}$")


def without_time(name: str, moments: Collection[float]) -> str | None:
    """The name with a mark for the time in it, if that is near one of the moments. Otherwise None."""
    spans = [
        found.span()
        for found in _EPOCH.finditer(name)
        if any(abs(int(found[1]) - moment) <= _NEAR for moment in moments)
    ]
    for found in _TIME.finditer(name):
        before = name[: found.start()]
        # With no date, four digits are rather a count, and so are six that start with zeros.
        alone = found[5] and (found[3] or found[2] != "00") and not before[-1:].isdigit()
        if (alone or _DATE_BEFORE.search(before)) and any(
            (near.tm_hour, near.tm_min) == (int(found[2]), int(found[4]))
            and (alone or f"{near.tm_mday:02d}" in before[-12:])
            for near in _minutes(moments)
        ):
            spans.append(found.span(1))
    marked = ("\0" if any(a <= place < b for a, b in spans) else sign for place, sign in enumerate(name))
    return re.sub("\0+", "\0", "".join(marked)) if spans else None


def _minutes(moments: Collection[float]) -> list[time.struct_time]:
    return [
        zone(moment + shift)
        for moment in moments
        for shift in range(-_NEAR, _NEAR + 1, 60)
        for zone in (time.localtime, time.gmtime)
    ]
