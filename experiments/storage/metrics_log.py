"""Reads and writes a run's metrics, as JSON Lines and TensorBoard events."""

import contextlib
import json
import math
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from experiments.storage import locks, schema
from experiments.utils import file_io
from experiments.utils.file_io import AnyPath


def read_metrics(workdir: AnyPath) -> list[dict[str, Any]]:
    """Reads the records of `metrics.jsonl`, ignoring a last line that a kill has truncated.

    Args:
        workdir: The work directory.

    Returns:
        The records in the order of writing, each with `phase`, `step`, `seconds` and its metrics.
        Empty if the file does not exist.

    Raises:
        ValueError: If a complete line is not a record.
    """
    path = workdir / schema.METRICS_FILE
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    return [_parse_record(line, number, path) for number, line in enumerate(lines, 1)]


def to_tag(name: str) -> str:
    """Converts a metric's name, such as `train.loss`, to a dashboard's tag, `train/loss`."""
    return name.replace(".", "/", 1)


class MetricsWriter:
    """The writer of one training phase's metrics.

    An object store cannot append, so the files of a remote work directory grow in a temporary
    directory, and `flush` uploads them.
    """

    def __init__(self, workdir: AnyPath | None, phase: str, step: int, validated_step: int) -> None:
        """Deletes the records that were written after the checkpoint that the phase resumes from.

        Args:
            workdir: The work directory, or None to write nothing.
            phase: `"pretraining"` or `"training"`.
            step: The checkpoint's step within the phase.
            validated_step: The checkpoint's last validated step, or -1.
        """
        self._workdir, self._phase, self._purge_step = workdir, phase, step + 1
        if workdir is None:
            return

        def should_keep_record(record: dict[str, Any]) -> bool:
            if record["phase"] != phase:
                return record["phase"] == "pretraining"
            return record["step"] <= (validated_step if "val.loss" in record else step)

        records = filter(should_keep_record, read_metrics(workdir))
        content = "".join(file_io.to_json(record) + "\n" for record in records)
        self._cleanup = contextlib.ExitStack()
        self._local_directory = Path(
            self._cleanup.enter_context(tempfile.TemporaryDirectory())
            if file_io.is_remote(workdir)
            else workdir
        )
        file_io.write_file(self._local_directory / schema.METRICS_FILE, content.encode())
        self._event_writer: Any = None
        self._needs_upload = True

    def write(self, step: int, seconds: float, metrics: Mapping[str, float]) -> None:
        """Appends one record.

        Args:
            step: The step within the phase.
            seconds: The run's elapsed time, over all launches.
            metrics: Values by name, such as `train.loss`. A non-finite value is null in
                `metrics.jsonl`, and is omitted from the TensorBoard events.

        Raises:
            OSError: If a file cannot be written.
        """
        if self._workdir is None:
            return
        record = {"phase": self._phase, "step": step, "seconds": round(seconds, 4), **metrics}
        path = self._local_directory / schema.METRICS_FILE
        with file_io.report_write_errors(path), path.open("a", encoding="utf-8") as stream:
            stream.write(file_io.to_json(record) + "\n")
        values = [
            {"tag": to_tag(name), "simple_value": value}
            for name, value in metrics.items()
            if math.isfinite(value)
        ]
        self._write_events({"step": step, "summary": {"value": values}})
        self._needs_upload = True

    def flush(self) -> None:
        """Uploads the metrics if the work directory is remote.

        Raises:
            OSError: If an upload fails, or another job has taken the work directory.
        """
        if self._workdir is None or not file_io.is_remote(self._workdir) or not self._needs_upload:
            return
        locks.verify_leases()
        for path in filter(Path.is_file, self._local_directory.rglob("*")):
            remote_path = self._workdir / path.relative_to(self._local_directory)
            file_io.write_file(remote_path, path.read_bytes())
        self._needs_upload = False

    def close(self) -> None:
        """Flushes the metrics, and purges stale TensorBoard events even if nothing was written."""
        if self._workdir is not None:
            with self._cleanup:
                self._write_events()
                self.flush()

    def _write_events(self, *events: dict[str, Any]) -> None:
        """Writes in this thread, because `SummaryWriter`'s thread would not report a full disk."""
        # The import is slow, so it follows the first step.
        from tensorboardX.proto.event_pb2 import Event
        from tensorboardX.record_writer import RecordWriter

        directory = self._local_directory / schema.EVENT_DIRECTORY / self._phase
        with file_io.report_write_errors(directory):
            if self._event_writer is None:
                file_io.make_directory(directory)
                # TensorBoard reads the files in the order of their names.
                path = directory.absolute() / f"events.out.tfevents.{time.time():.6f}"
                self._event_writer = RecordWriter(str(path))
                self._cleanup.callback(_close_quietly, self._event_writer)
                purge_event = {"step": self._purge_step, "session_log": {"status": "START"}}
                events = {"file_version": "brain.Event:2"}, purge_event, *events
            for fields in events:
                self._event_writer.write(Event(wall_time=time.time(), **fields).SerializeToString())
            self._event_writer.flush()


def _close_quietly(event_writer: Any) -> None:
    with contextlib.suppress(OSError):  # Every write was flushed, and has reported its own error.
        event_writer.close()


def _parse_record(line: bytes, line_number: int, path: AnyPath) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        record = json.loads(line)
        if isinstance(record, dict) and "phase" in record and isinstance(record.get("step"), int):
            return record
    raise ValueError(
        f"Line {line_number} of {path} is not a record of metrics. Delete that line, or restore "
        "the file from a backup."
    )
