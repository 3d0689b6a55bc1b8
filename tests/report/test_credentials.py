"""Credentials are hidden, and what only looks like one is not."""

import pytest

from hvdrl.report.credentials import shown_value, without_credentials


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("at https://me:p@ss@host/x", "at https://***@host/x"),
        ("postgresql://db/runs?password=x&ssl=1", "postgresql://db/runs?password=***&ssl=1"),
        ("a.py --wandb-api-key 0123456789 --seed 1", "a.py --wandb-api-key *** --seed 1"),
        ("a.py --db_password 'two words' hub.token=0123456789", "a.py --db_password *** hub.token=***"),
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
