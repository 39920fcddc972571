"""Times this library and the peers on the five workloads, and prints a Markdown table.

    LEARN2LEARN_SOURCE=DIR python -m benchmarks.compare

The implementations are timed in alternating rounds. The PyTorch peers need the `peers` extra, in
this environment or in that of --peer_python.
"""

import contextlib
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import jax
from absl import app, flags

from benchmarks import launch, markdown, problems, timing
from benchmarks.implementation import CPU_PEERS, LIBRARY, PLAIN_JAX
from benchmarks.workloads import WORKLOADS
from experiments.utils import runtime

FLAGS = flags.FLAGS
COLUMN_NAMES = (
    *("Workload", "Implementation", "Step (ms)", "Speedup", "Matmul rate"),
    *("Compile (s)", "Peak (MB)", "Error"),
)


def measure_workload(
    workload_name: str, directory: Path
) -> tuple[list[launch.TrainingMeasurement], dict[str, launch.PeerProcess]]:
    """Times this library and each of `--peers` for `--rounds` rounds.

    Args:
        workload_name: A key of `WORKLOADS`.
        directory: An empty directory for the dataset, the reference gradient and the cache.

    Returns:
        This library's measurement in each round, and the exited peers by name.
    """
    workload = WORKLOADS[workload_name]
    problems.write_reference(workload, directory)
    # The cache starts empty, so the first launch measures compilation.
    overrides = workload.get_config_overrides() | {"data.cache": directory}
    if not workload.is_regression:
        overrides |= launch.write_random_dataset(directory, workload.input_shape, workload.ways)
    with contextlib.ExitStack() as stack:
        peers, measurements = {}, []
        for peer_name in FLAGS.peers:
            python = sys.executable if peer_name == PLAIN_JAX else FLAGS.peer_python
            startup_timeout = FLAGS.startup_timeout if peer_name == PLAIN_JAX else None
            command = [python, "-m", "benchmarks.worker", peer_name, workload_name, directory]
            peers[peer_name] = stack.enter_context(launch.start_peer(command, startup_timeout))
        for _ in range(FLAGS.rounds):
            measurements.append(launch.time_training(workload.config_name, overrides))
            for peer in peers.values():
                peer.run_timing_round(FLAGS.seconds)
    return measurements, peers


def compare_workload(workload_name: str, matmul_rate: float) -> Iterator[list[str]]:
    """Measures one workload, and formats the results.

    Args:
        workload_name: A key of `WORKLOADS`.
        matmul_rate: The device's FLOP/s on large matrix products.

    Yields:
        The cells after the workload's name, for this library and then for each peer.
    """
    with tempfile.TemporaryDirectory() as directory:
        measurements, peers = measure_workload(workload_name, Path(directory))
    library_seconds = median(x.step_seconds for x in measurements)

    def format_speed(seconds: float) -> list[str]:
        utilization = WORKLOADS[workload_name].count_flops() / seconds / matmul_rate
        return [f"{1e3 * seconds:.4g}", f"{seconds / library_seconds:.1f}x", f"{utilization:.0%}"]

    cold_and_warm_startup = " / ".join(f"{x.startup_seconds:.1f}" for x in measurements[:2])
    peak_memory = f"{max(x.peak_megabytes for x in measurements):.0f}"
    yield [LIBRARY, *format_speed(library_seconds), cold_and_warm_startup, peak_memory, ""]
    for peer_name, peer in peers.items():
        if peer.startup_info is None:
            yield [peer_name, f"not ready in {FLAGS.startup_timeout:.0f} s", *[""] * 5]
            continue
        yield [
            peer_name,
            *format_speed(median(peer.step_seconds)),
            f"{peer.startup_info['compile_seconds']:.1f}",
            f"{peer.peak_megabytes:.0f}",
            f"{peer.startup_info['error']:.0e}",
        ]


def main(_: list[str]) -> None:
    """Prints the table for `--workloads`."""
    runtime.configure_logging()
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # Several processes share a GPU.
    if "learn2learn" in FLAGS.peers and "LEARN2LEARN_SOURCE" not in os.environ:
        sys.exit(
            "--peers includes learn2learn, but LEARN2LEARN_SOURCE is not set. Set it to the "
            "directory of learn2learn's unpacked source, or remove learn2learn from --peers."
        )
    matmul_rate, device_kind = timing.measure_matmul_rate(), jax.devices()[0].device_kind
    print(f"jax {jax.__version__} on {device_kind}: {matmul_rate / 1e9:.0f} GFLOP/s\n")
    markdown.print_header(*COLUMN_NAMES)
    for workload_name in FLAGS.workloads:
        for cells in compare_workload(workload_name, matmul_rate):
            markdown.print_row(workload_name, *cells)


if __name__ == "__main__":
    flags.DEFINE_list("workloads", list(WORKLOADS), "The workloads to run.")
    flags.DEFINE_list("peers", CPU_PEERS, "The peers to run.")
    flags.DEFINE_string("peer_python", sys.executable, "The Python executable that has PyTorch.")
    flags.DEFINE_integer("rounds", 3, "The number of timing rounds.", lower_bound=1)
    flags.DEFINE_float("seconds", 2, "The minimum duration of a peer's timing round, in seconds.")
    flags.DEFINE_float(
        "startup_timeout",
        60,
        "The seconds that the plain JAX peer has to compile, run two steps and check its gradient.",
    )
    flags.register_validator(
        "workloads", lambda names: set(names) <= set(WORKLOADS), f"Choose among {[*WORKLOADS]}."
    )
    flags.register_validator(
        "peers", lambda names: set(names) <= set(CPU_PEERS), f"Choose among {CPU_PEERS}."
    )
    app.run(main)
