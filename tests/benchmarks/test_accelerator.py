"""Tests how the accelerator benchmark stores and resumes its jobs. No test asserts a duration."""

import re

import pytest

from tests.helpers import run_python


@pytest.mark.slow
def test_second_launch_reuses_stored_results_after_a_failed_job(tmp_path):
    command = ["-m", "benchmarks.accelerator", f"--output_directory={tmp_path}"]
    command += ["--workloads=sinusoid", "--peers=plain jax"]
    first_output, errors = run_python(*command, "--variants=chunk=0", status=1)
    assert re.search(r"ValueError: .*chunk.*\b0\b", errors)
    assert "1 measurements failed" in errors
    stored_rows = {line for line in first_output.splitlines() if "chunk=0" not in line}
    second_output, _ = run_python(*command, "--timeout=0.001")  # Any new job would time out.
    assert set(second_output.splitlines()) == stored_rows
    assert "x the fastest peer, plain jax" in second_output
