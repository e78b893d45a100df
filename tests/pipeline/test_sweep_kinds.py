"""What each kind of sweep says of resuming and replaying it."""

import harness
from tests.kit import mlflow_client


def test_an_audit_is_neither_resumed_nor_offered_for_a_replay_and_a_plain_sweep_is(cli, task_file):
    def description():
        parent = harness.load_runs()["sweep"][0]
        return mlflow_client().get_run(parent).data.tags.get("mlflow.note.content", "")

    task_file("reference = lambda x: x * 2", "double.py")
    audited = cli("audit", "double.py", "--log")
    assert (audited.status, "resume=" in audited.err) == (0, False)
    assert "harness replay" not in description()
    assert cli("resume=latest").refused("is an audit")

    assert "harness resume=" in cli("-m", "hardware=b200", "seed=1,2").err
    assert "harness replay" in description()
    assert cli("resume=latest").status == 0
