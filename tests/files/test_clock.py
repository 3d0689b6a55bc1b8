"""A time in a name is told from a count."""

from datetime import datetime, timedelta

import pytest

from hvdrl.files.clock import without_time

NOW = datetime(2031, 5, 17, 12, 48, 59, 123456)


@pytest.mark.parametrize(
    "form",
    [
        "ppo__1__%s",
        "%s.%f",
        "%Y%m%d%H%M%S",
        "%b%d_%H-%M-%S_host",
        "%m%d_%H%M",
        "run_%H%M%S",
        "%F %T.%f",
        "%H-%M-%S",
    ],
)
def test_two_ranks_names_match(form):
    names = [moment.strftime(form) for moment in (NOW, NOW + timedelta(seconds=1.5))]
    first, second = (without_time(name, [NOW.timestamp()]) for name in names)
    assert first == second is not None
    assert without_time(names[0], [NOW.timestamp() + 3 * 3600 + 1234]) is None


@pytest.mark.parametrize("name", ["step_1248.pt", "seed_12_48", "model_1000000000.pt", "episode_000123", "7"])
def test_a_count_is_no_time(name):
    assert without_time(name, [NOW.timestamp(), NOW.replace(hour=0, minute=1).timestamp()]) is None


def test_what_follows_the_time_still_tells_names_apart():
    names = {without_time(f"{NOW:%Y%m%d_%H%M%S}_seed{seed}", [NOW.timestamp()]) for seed in range(3)}
    assert len(names) == 3
