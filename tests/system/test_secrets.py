import pytest

from harness.system.secrets import without_secrets


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("at postgresql://me:hunter2@db/runs now", "at postgresql://db/runs now"),
        ("http://db/?a=1&token=hunter2&b=2", "http://db/?a=1&token=***&b=2"),
        ("env.vars.HF_TOKEN=hunter2 env.vars.X=1", "env.vars.HF_TOKEN=*** env.vars.X=1"),
    ],
)
def test_a_secret_is_taken_out_and_the_rest_stays(text, shown):
    assert without_secrets(text) == shown
