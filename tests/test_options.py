"""Options as people type them."""

import pytest

import hvdrl
from hvdrl.options import Options


def test_variables_in_any_case_and_with_spaces():
    given = {"HVDRL_BATCH": " Split ", "HVDRL_SHARD": "NO", "HVDRL_SHARE_GPUS": "yes", "HVDRL_TIMEOUT": "1e3"}
    assert Options.from_environment(given) == Options(
        batch="split", shard=False, share_gpus=True, timeout=1000
    )


def test_a_misspelt_variable_gets_the_nearest_name():
    with pytest.raises(ValueError, match="Did you mean HVDRL_TRANSPORT"):
        Options.from_environment({"HVDRL_TRANSPROT": "horovod"})


def test_an_unknown_option_fails_where_it_is_written():
    with pytest.raises(TypeError, match=r"'bach' is not an hvdrl option\. Did you mean 'batch'"):
        hvdrl.distribute(bach="split")


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("batch", "half", "'per_rank' or 'split'"),
        ("check_every", 0, "a whole number above 0"),
        ("check_every", 2.5, "a whole number above 0"),
        ("timeout", float("nan"), "a number of seconds"),
        ("lr_scale", -1, "'none', 'linear', 'sqrt'"),
        ("shard", "maybe", "true or false"),
    ],
)
def test_a_bad_value_lists_the_good_ones(name, value, expected):
    with pytest.raises(ValueError, match=f"{name}=.* is not valid. Use {expected}"):
        hvdrl.distribute(**{name: value})


def test_what_cannot_be_distributed():
    with pytest.raises(TypeError, match="Options go by name"):
        hvdrl.distribute("split")
    with pytest.raises(hvdrl.UnsupportedError, match="is a generator"):
        hvdrl.distribute(lambda: (yield))
