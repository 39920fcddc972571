"""Progress reporting on standard error."""

import logging
import sys
import time

import jax
from tqdm import tqdm

log = logging.getLogger(__name__)

_LOG_INTERVAL_SECONDS = 10


class ProgressBar:
    """A progress bar on a terminal, or else a periodic log line."""

    def __init__(self, title: str, initial: int, total: int, unit: str = "step") -> None:
        """Opens the bar. Only process 0 displays one.

        Args:
            title: The text before the bar.
            initial: The number of units that are already complete.
            total: The total number of units.
            unit: The name of one unit.
        """
        is_hidden = not sys.stderr.isatty() or jax.process_index() > 0
        self._bar = tqdm(desc=title, initial=initial, total=total, unit=unit, disable=is_hidden)
        self._title, self._total, self._last_log_time = title, total, time.monotonic()

    def update(self, completed: int, note: str = "") -> None:
        """Updates the bar, or logs a line if one is due.

        Args:
            completed: The number of complete units, including the initial ones.
            note: The text after the count. A final update with a note is always logged.
        """
        if not self._bar.disable:
            self._bar.set_postfix_str(note, refresh=False)
            self._bar.update(completed - self._bar.n)
            return
        is_due = time.monotonic() - self._last_log_time > _LOG_INTERVAL_SECONDS
        if is_due or (note and completed == self._total):
            self._last_log_time = time.monotonic()
            log.info("%s %d/%d%s", self._title, completed, self._total, note and f", {note}")

    def close(self) -> None:
        """Closes the bar, leaving its last state on the terminal."""
        self._bar.close()
