"""Options as people type them."""

import pytest

import hvdrl
from hvdrl.options import Options


def test_variables_in_any_case_and_with_spaces():
    given = {"HVDRL_BATCH": " Split ", "HVDRL_SHARD": "NO", "HVDRL_SHARE_GPUS": "yes", "HVDRL_TIMEOUT": "1e3"}
    assert Options.from_environment(given) == Options(
        batch="split", shard=False, share_gpus=True, timeout=1000
    )


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("checkpoint_dir", " My Läufe/報告 ", "My Läufe/報告"),
        ("checkpoint_dir", "None", None),
        ("checkpoint_every", "500", 500),
        ("checkpoint_every", " 10 MIN", "10 min"),
        ("timeout", "1.5 H", 5400),
        ("warn_after", "90s", 90),
        ("batch", "Per-Rank", "per_rank"),
        ("lr_scale", "SQRT", "sqrt"),
        ("share_gpus", " 1 ", True),
        ("tags", "Team = RL; note=a, b,url=x?y=1,", {"Team": "RL", "note": "a, b", "url": "x?y=1"}),
        ("tags", '{"seed": 1}', {"seed": "1"}),
        ("keep_best", "eval/Return", "max:eval/Return"),
        ("keep_best", " MIN: td_error", "min:td_error"),
        ("run_name", " My 'run' ", "My 'run'"),
    ],
)
def test_paths_times_and_words(name, text, value):
    assert getattr(Options.from_environment({f"HVDRL_{name.upper()}": text}), name) == value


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
        ("lr_scale", -1, "'auto', 'none', 'linear', 'sqrt'"),
        ("tags", "baseline", "a dictionary, or pairs"),
        ("keep_best", "min:", "a metric's name"),
        ("shard", "maybe", "true or false"),
        ("checkpoint_dir", "s3://bucket/run", "the path of a folder"),
        ("checkpoint_every", "10 fortnights", "a number of steps above 0, or a time"),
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


@pytest.mark.parametrize(("text", "value"), [("1M", 10**6), ("50k", 50_000), ("1m", "1m"), ("2MIN", "2min")])
def test_a_capital_m_is_a_million_steps(text, value):
    assert Options.from_environment({"HVDRL_CHECKPOINT_EVERY": text}).checkpoint_every == value
