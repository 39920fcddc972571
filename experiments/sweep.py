"""Runs a grid or a random search over config keys and seeds, and compares the results.

    python -m experiments.sweep --config=sinusoid --workdir=runs/sweep \\
        --grid.method=maml,mc2 --grid.seed=0,1,2 --random.train.rate=log:1e-4:1e-2 --samples=4

Running the same command again skips the finished trials and resumes the others.
--slurm.partition=NAME, or any other option of submitit's SlurmExecutor, submits the trials to
Slurm. docs/sweeps.md describes the flags.
"""

from absl import flags

from experiments import cli
from experiments.sweeps.runner import MAX_WORKERS, run_sweep
from experiments.sweeps.trials import DEFAULT_SAMPLE_COUNT, MAX_TRIALS, SearchSpace


def main(groups: cli.FlagGroups) -> None:
    """Runs the sweep that the flags describe.

    Args:
        groups: The `--config.`, `--grid.`, `--random.` and `--slurm.` flags.
    """
    run_sweep(
        flags.FLAGS.config,
        groups["config"],
        SearchSpace(groups["grid"], groups["random"], flags.FLAGS.samples),
        flags.FLAGS.workdir,
        shard=flags.FLAGS.shard,
        max_workers=flags.FLAGS.workers,
        slurm_options=groups["slurm"],
        with_report=flags.FLAGS.report,
        overwrite=flags.FLAGS.overwrite,
    )


if __name__ == "__main__":
    cli.define_config_flag()
    flags.DEFINE_string("workdir", None, "The parent of the trials' directories.", required=True)
    flags.DEFINE_integer(
        "samples",
        None,
        f"The number of samples of a --random search, {DEFAULT_SAMPLE_COUNT} by default. "
        f"A sweep has at most {MAX_TRIALS} trials.",
    )
    flags.DEFINE_string("shard", "0/1", "i/n runs every nth trial from index i, for job arrays.")
    flags.DEFINE_integer(
        "workers", None, f"The maximum number of concurrent local trials, up to {MAX_WORKERS}."
    )
    flags.DEFINE_bool("report", False, "Also write report.html for the selected settings.")
    cli.define_overwrite_flag()
    cli.run_command(main, "config", "grid", "random", "slurm")
