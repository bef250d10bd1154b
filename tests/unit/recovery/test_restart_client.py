import contextlib
from unittest import mock

from elastic_agent.recovery.restart_client import RestartClient
from tests.rig.disk import full_disk


def test_a_frameworks_save_reports_a_full_disk_and_waits_for_room(tmp_path, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "0")
    setup, text = mock.Mock(working_dir=tmp_path, saves_dir=tmp_path / "saves"), "x" * 100_000
    with contextlib.ExitStack() as disk:
        connection = mock.Mock(**{"send.side_effect": lambda report: disk.close()})
        job = RestartClient(setup, connection)
        disk.enter_context(full_disk())
        job._replace_folder("train-0", 1, {"state": text})
    assert [call.args[0].own_disk for call in connection.send.call_args_list] == [True]
    assert (job.newest("train-0") / "state").read_text() == text
