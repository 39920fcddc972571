"""Runs `experiments.main`, and sends a signal to its own process while it saves a checkpoint.

    python -m tests.experiments.loops.signal_injector SIGNAL SAVE_COUNT DELAY FLAGS...

The signal is sent DELAY seconds after the final rename of save number SAVE_COUNT begins, so that
its timing does not depend on the machine's speed. Every block of steps is saved.
"""

import itertools
import os
import re
import runpy
import sys
import threading

from experiments.loops import training


def schedule_signal(signal_number, save_count, delay):
    save_counter = itertools.count(1)

    def handle_audit_event(event, arguments):
        is_commit = event == "os.rename" and re.search(r"checkpoints/\d+$", str(arguments[1]))
        if is_commit and next(save_counter) == save_count:
            if delay:
                threading.Timer(delay, os.kill, (os.getpid(), signal_number)).start()
            else:
                os.kill(os.getpid(), signal_number)

    sys.addaudithook(handle_audit_event)


if __name__ == "__main__":
    schedule_signal(int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]))
    del sys.argv[1:4]
    training.CHECKPOINT_INTERVAL_BOUNDS = 0, 0
    runpy.run_module("experiments.main", run_name="__main__")
