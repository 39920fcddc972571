"""Times this library and the peers on an accelerator, and checks their gradients against the CPU.

    python -m benchmarks.accelerator --output_directory=runs/accelerator

It needs no data. Each job is a process that compiles one program. Its result is printed and stored
as soon as it exits, so the same command resumes after an interruption.
"""

import importlib.util
import json
import os
import subprocess
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from absl import app, flags

from benchmarks import markdown
from benchmarks.implementation import CHECK_JOB, GPU_PEERS, LIBRARY, PLAIN_JAX, REFERENCE_JOB
from benchmarks.workloads import WORKLOADS

FLAGS = flags.FLAGS
COLUMN_NAMES = (
    *("Workload", "Implementation", "Device", "Step (ms)"),
    *("Compile (s)", "Gradient error", "Note"),
)
Result = dict[str, Any]


def run_job(workload_name: str, job_name: str, reference: Future | None = None) -> Result:
    """Runs one job unless its result is already stored, and prints its row.

    Args:
        workload_name: A key of `WORKLOADS`.
        job_name: The job, as `accelerator_job.run_measurement` defines it.
        reference: The workload's `REFERENCE_JOB`, if it has to complete before this job starts.

    Returns:
        The job's result, or `{"failed": True}` if it failed or exceeded `--timeout`.
    """
    directory = Path(FLAGS.output_directory) / workload_name
    path = directory / f"{job_name}.json"
    if not path.exists():
        if reference:
            reference.result()
        directory.mkdir(parents=True, exist_ok=True)
        environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        environment |= {"JAX_PLATFORMS": "cpu"} if job_name == REFERENCE_JOB else {}
        try:
            subprocess.run(
                [sys.executable, "-m", "benchmarks.accelerator_job", workload_name, job_name, path],
                env=environment,
                timeout=FLAGS.timeout,
                check=True,
                stderr=subprocess.PIPE,
            )
        except subprocess.SubprocessError as error:
            sys.stderr.write((error.stderr or b"").decode()[-1500:])
            _print_result(workload_name, job_name, {"note": f"Failed: {type(error).__name__}"})
            return {"failed": True}
    result = json.loads(path.read_text())
    if job_name != REFERENCE_JOB:
        _print_result(workload_name, job_name, result)
    return result


def run_all_jobs() -> dict[tuple[str, str], Result]:
    """Runs the jobs that the flags select, and returns their results by workload and job name."""
    library_job_names = [LIBRARY, *(f"{LIBRARY} {variant}" for variant in FLAGS.variants)]
    # The check has only two tasks, so its default convolution form may differ from the timed one.
    check_job_names = [CHECK_JOB, f"{CHECK_JOB} convolution_form=patches"] if FLAGS.check else []
    dependent_job_names = check_job_names + FLAGS.peers  # These read the reference job's files.
    first_job, *other_jobs = [
        (workload_name, job_name)
        for job_name in library_job_names
        for workload_name in FLAGS.workloads
    ]
    # The first job runs alone, so that its result does not wait for other compilations.
    results = {first_job: run_job(*first_job)}
    with ThreadPoolExecutor() as cpu_pool, ThreadPoolExecutor(FLAGS.jobs) as device_pool:
        references = {
            workload_name: cpu_pool.submit(run_job, workload_name, REFERENCE_JOB)
            for workload_name in (FLAGS.workloads if dependent_job_names else ())
        }
        futures = {job: device_pool.submit(run_job, *job) for job in other_jobs}
        for job_name in dependent_job_names:
            for workload_name, reference in references.items():
                job = workload_name, job_name
                futures[job] = device_pool.submit(run_job, *job, reference)
    return results | {job: future.result() for job, future in futures.items()}


def _print_result(workload_name: str, job_name: str, result: Result) -> None:
    formats = {"device": "", "step_ms": ".4g", "compile_seconds": ".0f", "error": ".0e", "note": ""}
    cells = [format(result[key], spec) if key in result else "" for key, spec in formats.items()]
    markdown.print_row(workload_name, job_name, *cells)


def _print_speedup(workload_name: str, results: dict[tuple[str, str], Result]) -> None:
    library_result = results[workload_name, LIBRARY]
    # Skip peers on another device: a PyTorch build without CUDA runs on the CPU.
    step_ms_by_peer = {
        peer_name: results[workload_name, peer_name]["step_ms"]
        for peer_name in FLAGS.peers
        if results[workload_name, peer_name].get("device") == library_result.get("device", "")
    }
    if step_ms_by_peer:
        fastest_peer = min(step_ms_by_peer, key=step_ms_by_peer.__getitem__)
        speedup = step_ms_by_peer[fastest_peer] / library_result["step_ms"]
        print(f"{workload_name}: {speedup:.1f}x the fastest peer, {fastest_peer}.")


def main(_: list[str]) -> None:
    """Prints the table and each workload's speedup, and exits with status 1 if a job failed."""
    markdown.print_header(*COLUMN_NAMES)
    results = run_all_jobs()
    for workload_name in FLAGS.workloads:
        _print_speedup(workload_name, results)
    if failure_count := sum("failed" in result for result in results.values()):
        sys.exit(f"{failure_count} measurements failed. Run the same command to retry only those.")


if __name__ == "__main__":
    installed_peers = GPU_PEERS if importlib.util.find_spec("torch") else [PLAIN_JAX]
    flags.DEFINE_string("output_directory", "runs/accelerator", "The directory for the results.")
    flags.DEFINE_list("workloads", list(WORKLOADS), "The workloads to run.")
    flags.DEFINE_list("peers", installed_peers, "The peers to run.")
    flags.DEFINE_list(
        "variants",
        [],
        "Additional settings to time, each as space-separated KEY=VALUE pairs. A KEY is a field of "
        "Execution or of backends.Policy, an XLA option, `augment` or `sampling_only`.",
    )
    flags.DEFINE_bool("check", True, "Compare the float64 meta-gradient with the CPU's.")
    flags.DEFINE_integer("jobs", 4, "The number of jobs that compile in parallel.", lower_bound=1)
    flags.DEFINE_float("timeout", 600, "The seconds per job, including its wait for the device.")
    flags.register_validator(
        "workloads", lambda names: set(names) <= set(WORKLOADS), f"Choose among {[*WORKLOADS]}."
    )
    app.run(main)
