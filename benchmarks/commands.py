"""Times complete commands: the shipped configs, a sweep, and loading a dataset.

python -m benchmarks.commands configs [CONFIG ...]
python -m benchmarks.commands sweep
python -m benchmarks.commands vmapped
python -m benchmarks.commands load miniimagenet DIR
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np

import metacurv_jax as mc
from benchmarks import launch, markdown, problems
from benchmarks.timing import measure_seconds
from benchmarks.workloads import WORKLOADS
from metacurv_jax import data
from metacurv_jax.training.parallel import take_steps

# The input shape and the ways of each network's largest shipped config. The other configs have
# images of the same or a smaller size.
LARGEST_CONFIGS = {
    "omniglot:paper_20way": ((28, 28, 1), 20),
    "miniimagenet:meta_curvature": ((84, 84, 3), 5),
    "miniimagenet:resnet12": ((84, 84, 3), 5),
    "features:leo": ((640,), 5),
    "folder:scratch": ((32, 32, 3), 5),
}


def time_configs(directory: Path, *config_names: str) -> None:
    """Prints the step time and the peak memory of shipped configs on random data.

    Args:
        directory: A temporary directory for the datasets.
        *config_names: Keys of `LARGEST_CONFIGS`. The default is all of them.
    """
    markdown.print_header("Config", "Step (s)", "Peak (MB)")
    for name in config_names or LARGEST_CONFIGS:
        overrides = launch.write_random_dataset(directory, *LARGEST_CONFIGS[name])
        result = launch.time_training(name, overrides, block_count=1)
        cells = f"{result.step_seconds:.3g}", f"{result.peak_megabytes:.0f}"
        markdown.print_row(f"`{name}`", *cells)


def time_sweep(directory: Path) -> None:
    """Prints the time of 16 short sinusoid trials, as one sweep and as separate launches.

    The sweep and the launches have separate compilation caches, and both start empty.

    Args:
        directory: A temporary directory for the work directories and the caches.
    """
    seeds, rates = "0,1,2,3", "0.0003,0.001,0.003,0.01"

    def time_command(module_name: str, run_name: str, *flags: str) -> float:
        cache = directory / module_name
        overrides = {"train.steps": 2000, "eval.episodes": 1000, "data.cache": cache}
        command = launch.make_command("sinusoid", overrides, module_name)
        command += [f"--workdir={directory / run_name}", *flags]
        start_time = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True)
        return time.perf_counter() - start_time

    grid_flags = f"--grid.seed={seeds}", f"--grid.train.rate={rates}"
    sweep_seconds = time_command("sweep", "all", *grid_flags)
    launch_seconds = sum(
        time_command(
            "main", f"{seed} {rate}", f"--config.seed={seed}", f"--config.train.rate={rate}"
        )
        for seed in seeds.split(",")
        for rate in rates.split(",")
    )
    ratio = launch_seconds / sweep_seconds
    print(f"One sweep: {sweep_seconds:.1f} s. 16 launches: {launch_seconds:.1f} s ({ratio:.1f}x).")


def time_vmapped_trials(_: Path) -> None:
    """Prints the time of 8 trials under `vmap`, relative to running them sequentially.

    The process is restricted to one core, as a sweep's worker is.
    """
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    learner, sampler = problems.make_workload_learner(WORKLOADS["sinusoid"]), data.Sinusoids()

    def run_trial(key: jax.Array) -> mc.State:
        return take_steps(learner, sampler, learner.init(key, sampler(key)), key, 200, tasks=25)[0]

    keys = jax.random.split(jax.random.key(0), 8)
    programs = jax.jit(lambda keys: jax.lax.map(run_trial, keys)), jax.jit(jax.vmap(run_trial))
    rounds = [[measure_seconds(lambda f=f: f(keys)) for f in programs] for _ in range(4)]
    sequential_seconds, vmap_seconds = np.median(rounds[1:], axis=0)  # The first round compiles.
    ratio = vmap_seconds / sequential_seconds
    print(f"8 trials under vmap take {ratio:.2f}x the time of 8 sequential trials.")


def time_loading(directory: Path, dataset_name: str, path: str) -> None:
    """Prints the time to load a benchmark dataset, with an empty cache and then with a filled one.

    Args:
        directory: A temporary directory for the cache.
        dataset_name: A benchmark's `data.name`.
        path: The directory or archive that contains its files.
    """
    for cache_state in ("cold", "warm"):
        start_time = time.perf_counter()
        data.load_benchmark(dataset_name, path, cache=data.Cache(directory))
        print(f"{dataset_name}, {cache_state}: {time.perf_counter() - start_time:.1f} s")


SUBCOMMANDS = {
    "configs": time_configs,
    "sweep": time_sweep,
    "vmapped": time_vmapped_trials,
    "load": time_loading,
}

if __name__ == "__main__":
    if not sys.argv[1:] or sys.argv[1] not in SUBCOMMANDS:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as temporary_directory:
        SUBCOMMANDS[sys.argv[1]](Path(temporary_directory), *sys.argv[2:])
