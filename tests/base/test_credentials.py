"""Credentials are hidden, and what only looks like one is not."""

import shlex

import pytest

from hvdrl.base.credentials import shown_command, shown_value, without_credentials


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
        ("401 for from-the-env", "401 for ***"),
        ("a.py --eos-token 2 --max-tokens 100000000 --tokenizer=sentencepiece", None),
    ],
)
def test_text(monkeypatch, text, shown):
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


def test_variables(monkeypatch):
    monkeypatch.setenv("WANDB_KEY", "first-value")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "http://me:second/value@host")
    monkeypatch.setenv("PWD", "/third/value")
    assert without_credentials("first-value second%2Fvalue /third/value") == "*** *** /third/value"
