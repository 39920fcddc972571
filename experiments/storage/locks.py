"""Exclusive locks on directories: a file lock on a local disk, and a lease in an object store."""

import contextlib
import json
import logging
import platform
import random
import tempfile
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

import filelock

from experiments.storage import schema
from experiments.utils import file_io
from experiments.utils.file_io import AnyPath

log = logging.getLogger(__name__)

LEASE_SECONDS = 60.0
_RENEWALS_PER_LEASE = 4
_MAX_BACKOFF_SECONDS = 1.0

_held_leases: list["_Lease"] = []


class WorkdirLockedError(OSError):
    """The error for a work directory whose lock another job holds."""


@contextlib.contextmanager
def lock_workdir(workdir: file_io.PathLike) -> Iterator[None]:
    """Holds an exclusive lock, which a killed process does not keep.

    After a kill, a remote directory is free at once for the same machine, and after
    `LEASE_SECONDS` for others.

    Args:
        workdir: The local or remote directory to lock. Created if missing.

    Raises:
        WorkdirLockedError: If another job holds the lock.
    """
    workdir = file_io.to_path(workdir)
    with _Lease(workdir).hold() if file_io.is_remote(workdir) else _acquire_file_lock(workdir):
        yield


def verify_leases() -> None:
    """Checks that this process still holds its remote locks. Call it before writing under one.

    Raises:
        WorkdirLockedError: If a lease expired, and another job took the directory.
    """
    for lease in _held_leases:
        lease.verify()


def _acquire_file_lock(workdir: AnyPath) -> contextlib.AbstractContextManager[object]:
    with file_io.report_write_errors(workdir):
        workdir.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(filelock.Timeout):
            return filelock.FileLock(workdir / schema.LOCK_FILE).acquire(blocking=False)
    raise WorkdirLockedError(
        f"Another job holds the lock of --workdir={workdir}. Wait for it to end, or use another "
        "--workdir."
    )


class _Lease:
    """A claim object with an expiry time, which a background thread renews.

    A job writes its claim, lists the claims, and holds the lock if no other is live. Listings of
    Cloud Storage are strongly consistent, so of two concurrent jobs at least one sees the other.
    """

    def __init__(self, workdir: AnyPath) -> None:
        self._workdir = workdir
        self._claim_path = workdir / schema.LEASE_DIRECTORY / uuid.uuid4().hex

    @contextlib.contextmanager
    def hold(self) -> Iterator[None]:
        """Acquires the lease, renews it during the context, and releases it."""
        process_lock_path = _get_process_lock_path(self._claim_path)
        with contextlib.ExitStack() as stack:
            stack.callback(process_lock_path.unlink, missing_ok=True)
            stack.enter_context(filelock.FileLock(process_lock_path))
            stack.callback(self._claim_path.unlink, missing_ok=True)
            self._acquire()
            stop_event = threading.Event()
            thread = threading.Thread(target=self._renew_until, args=(stop_event,), daemon=True)
            thread.start()
            stack.callback(thread.join)
            stack.callback(stop_event.set)
            _held_leases.append(self)
            stack.callback(_held_leases.remove, self)
            yield

    def verify(self) -> None:
        """Raises `WorkdirLockedError` if another job has taken the directory."""
        if not self._claim_path.exists() or self._find_other_holder():
            raise WorkdirLockedError(
                f"The lease on --workdir={self._workdir} expired, and another job took the "
                "directory. This job stops without saving."
            )

    def _acquire(self) -> None:
        while not (host := self._find_other_holder()):
            self._write_claim()
            if not self._find_other_holder():
                return
            self._claim_path.unlink()
            time.sleep(random.SystemRandom().uniform(0, _MAX_BACKOFF_SECONDS))
        raise WorkdirLockedError(
            f"Another job, on the host {host}, holds the lock of --workdir={self._workdir}. Wait "
            f"for it to end, or use another --workdir. The lock of a killed job expires in "
            f"{LEASE_SECONDS:.0f} seconds."
        )

    def _write_claim(self) -> None:
        claim = {"host": platform.node() or "unknown", "expires": time.time() + LEASE_SECONDS}
        file_io.write_json(self._claim_path, claim)

    def _find_other_holder(self) -> str | None:
        """Returns the host of another live claim, and deletes the claims that are not live."""
        for path in file_io.list_directory(self._claim_path.parent):
            if path == self._claim_path:
                continue
            with contextlib.suppress(FileNotFoundError):  # Its job may have released it.
                claim = json.loads(path.read_bytes())
                if claim["expires"] > time.time() and not _has_exited_locally(path):
                    return claim["host"]
                path.unlink()
                _get_process_lock_path(path).unlink(missing_ok=True)
        return None

    def _renew_until(self, stop_event: threading.Event) -> None:
        while not stop_event.wait(LEASE_SECONDS / _RENEWALS_PER_LEASE):
            try:
                self.verify()
                self._write_claim()
            except WorkdirLockedError:  # The next `verify_leases` reports it.
                return
            except Exception as error:  # The HTTP clients raise many types.
                log.warning("Cannot renew the lease on %s: %s", self._workdir, error)


def _get_process_lock_path(claim_path: AnyPath) -> Path:
    """Returns the local file that a claim's process keeps locked while it runs."""
    return Path(tempfile.gettempdir(), f"metacurv-{claim_path.name}.lock")


def _has_exited_locally(claim_path: AnyPath) -> bool:
    path = _get_process_lock_path(claim_path)
    # A timeout means that the process runs, and any other error that it is another user's.
    with contextlib.suppress(OSError):
        if path.exists():
            with filelock.FileLock(path).acquire(blocking=False):
                return True
    return False
