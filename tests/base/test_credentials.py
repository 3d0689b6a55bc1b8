"""Credentials are hidden, and what only looks like one is not."""

import shlex

import pytest

from hvdrl.base.credentials import (
    distinct_value,
    is_command,
    shown_command,
    shown_value,
    stored_command,
    without_credentials,
)


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("at https://me:p@ss@host/x", "at https://***@host/x"),
        ("postgresql://db/runs?password=x&ssl=1", "postgresql://db/runs?password=***&ssl=1"),
        ("a.py --wandb-api-key 0123456789 --seed 1", "a.py --wandb-api-key *** --seed 1"),
        ("a.py --db_password 'two words' hub.token=0123456789", "a.py --db_password *** hub.token=***"),
        ("no route to postgresql://me:pa/ss@db:5432/runs", "no route to postgresql://***@db:5432/runs"),
        ('os.environ["WANDB_KEY"] = "a b"; x = "y"', 'os.environ["WANDB_KEY"] = "***"; x = "y"'),
        (
            "login(key='0123456789abcdef0123') {'apiKey': 'x', 'lr': 1}",
            "login(key='***') {'apiKey': '***', 'lr': 1}",
        ),
        ("sorted(rows, key=score) d = {'key': 'observations'} at /home/me --sort-key return", None),
        ("Authorization: Bearer a.b-c, then", "Authorization: Bearer ***, then"),
        ("{'authorization': 'Basic YTpi'} X-Api-Key: abc", "{'authorization': '***'} X-Api-Key: ***"),
        ("https://a/b?sv=2020&sig=a%2Fb&x=1", "https://a/b?sv=2020&sig=***&x=1"),
        ("Uid=me;Pwd=abc;Server=db PWD={a;b}", "Uid=me;Pwd=***;Server=db PWD=***"),
        ("PWD=/home/me sig=0.5 the bearer of news, non-zero: yes", None),
        ("401 for from-the-env", "401 for ***"),
        ("a.py --eos-token 2 --max-tokens 100000000 --tokenizer=sentencepiece", None),
    ],
)
def test_text(monkeypatch, text, shown):
    monkeypatch.delenv("PYTEST_CURRENT_TEST")  # It holds the text, whose secrets would be known from there.
    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", "from-the-env")
    assert without_credentials(text) == (shown or text)


def test_settings():
    settings = {"db.password": "x", "API_KEY": "0123456789", "pad_token": "0", "key": "observations"}
    assert [shown_value(*pair) for pair in settings.items()] == ["***", "***", "0", "observations"]


@pytest.mark.parametrize(
    ("typed", "shown", "secret"),
    [
        ("--password 'ab&cd efgh' --seed 1", "--password *** --seed 1", "ab&cd efgh"),
        ("""--password="it's; mine" """, "--password=***", "it's; mine"),
        ("--secret -starts-with-a-dash", "--secret ***", "-starts-with-a-dash"),
        ("--db 'postgresql://me:p/a ss@db/runs'", "--db postgresql://***@db/runs", "p/a ss"),
        ("--wandb-key abcdef --db-pass ghijkl", "--wandb-key *** --db-pass ***", "ghijkl"),
        ("+logger.apiKey=ab&cdef lr=1", "+logger.apiKey=*** lr=1", "ab&cdef"),
        ("""--cfg '{"api_key": "a, b c", "n": 1}'""", """--cfg '{"api_key": "***", "n": 1}'""", "a, b c"),
        ("--forward-pass 2 --obs-key pixels --eos-token 2 --use-secret --n 'a b'", None, None),
    ],
)
def test_arguments_are_masked_whole_and_wherever_they_turn_up(monkeypatch, typed, shown, secret):
    monkeypatch.setattr("sys.argv", words := ["a.py", *shlex.split(typed)])
    assert shown_command(words) == f"a.py {shown or typed}"
    assert secret is None or without_credentials(f"refused {secret}.") == "refused ***."


@pytest.mark.parametrize(
    "setting",
    [
        "dataset_key=halfcheetah-medium-v2",
        "env_key=Walker2dBulletEnv-v0",
        "game_key=MontezumaRevengeNoFrameskip-v4",
        "pad_token=<|endoftext|>",
        "eos_token=end_of_text",
        "n_token=100000000",
        "forward_pass=20000",
        "rng_key=31415926535897932384",
        "use_secret=true",
    ],
)
def test_ordinary_settings_stay(setting):
    name, value = setting.split("=")
    assert (distinct_value(name, value), stored_command([f"--{name}", value])) == (
        value,
        shlex.join([f"--{name}", value]),
    )


def test_commands_that_differ_only_in_a_secret_are_told_apart():
    first, second = (["a.py", "--password", word] for word in ("first one", "second"))
    stored = stored_command(first)
    assert ("first" in stored, is_command(stored, first), is_command(stored, second)) == (False, True, False)
    assert is_command("a.py --password ***", first)  # As earlier releases stored it.
    assert not is_command("a.py --password ***", [*first, "--seed", "2"])
    assert len({distinct_value("db", f"postgresql://me:{word}@db") for word in "abc"}) == 3


def test_variables(monkeypatch):
    monkeypatch.setenv("WANDB_KEY", "first-value")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "http://me:second/value@host")
    monkeypatch.setenv("PWD", "/third/value")
    assert without_credentials("first-value second%2Fvalue /third/value") == "*** *** /third/value"
