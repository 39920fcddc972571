"""The files of metrics, after a crash and after damage."""

import struct

import pytest
from tensorboardX.proto.event_pb2 import Event, SessionLog

from experiments.storage.metrics_log import MetricsWriter, read_metrics


def read_events(path):
    """Parses TFRecords: a length of 8 bytes and a checksum, then the event and a checksum."""
    content, events = path.read_bytes(), []
    while content:
        (length,) = struct.unpack_from("<Q", content)
        events.append(Event.FromString(content[12 : 12 + length]))
        content = content[16 + length :]
    return events


def write_steps(workdir, first_step, last_step):
    writer = MetricsWriter(workdir, "training", first_step - 1, -1)
    for step in range(first_step, last_step + 1):
        writer.write(step, 0.0, {"train.loss": step / 2, "train.norm": float("nan")})
    writer.close()


def test_resuming_drops_a_torn_line_and_purges_later_events(tmp_path):
    write_steps(tmp_path, 1, 3)
    with (tmp_path / "metrics.jsonl").open("ab") as stream:
        stream.write(b'{"phase": "trai')
    write_steps(tmp_path, 3, 4)
    assert [record["step"] for record in read_metrics(tmp_path)] == [1, 2, 3, 4]
    _, path = sorted((tmp_path / "events/training").iterdir())
    version, purge, *events = read_events(path)
    assert version.file_version == "brain.Event:2"
    assert (purge.step, purge.session_log.status) == (3, SessionLog.START)
    assert [
        (event.step, value.tag, value.simple_value)
        for event in events
        for value in event.summary.value
    ] == [(3, "train/loss", 1.5), (4, "train/loss", 2.0)]


@pytest.mark.parametrize("line", [b"\0\0", b"\xff{", b"[1]", b'{"loss": 1}'])
def test_damaged_line_is_named(tmp_path, line):
    (tmp_path / "metrics.jsonl").write_bytes(b'{"phase": "training", "step": 1}\n' + line + b"\n")
    with pytest.raises(ValueError, match=r"Line 2 of .*metrics\.jsonl"):
        read_metrics(tmp_path)
