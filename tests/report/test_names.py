"""Any name becomes a key that MLflow accepts."""

import random

import pytest

from hvdrl.report.names import Keys


@pytest.mark.parametrize("seed", range(5))
def test_random_names_give_valid_and_distinct_keys(seed):
    from mlflow.utils.validation import _validate_metric_name

    draw, keys = random.Random(seed), Keys()
    names = {"".join(draw.choices("a./ [\\é報:%\n", k=draw.choice([0, 1, 2, 3, 5, 400]))) for _ in range(300)}
    for name in names:
        _validate_metric_name(keys(name))
    assert len({keys(name) for name in names}) == len(names)
