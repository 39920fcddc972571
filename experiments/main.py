"""Trains a meta-learner, and tests its best-validated parameters on unseen classes.

    python -m experiments.main --config=omniglot --workdir=runs/first --config.method=mc2

`--config.KEY=VALUE` overrides any config key. Running the same command again resumes training.
`--distributed.NAME=VALUE` sets an argument of jax.distributed.initialize; see docs/devices.md.
"""

if __name__ == "__main__":  # Before the slow imports.
    from experiments.utils.garbage_collection import reduce_collection_frequency

    reduce_collection_frequency()

from absl import flags

from experiments import cli
from experiments.loops.experiment import launch_experiment
from experiments.utils import file_io


def main(groups: cli.FlagGroups) -> None:
    """Runs the experiment of the flags. `groups` has those under `config` and `distributed`."""
    options = flags.FLAGS
    if options.overwrite and not options.workdir:
        raise ValueError("--overwrite has no effect without --workdir. Add it, or remove the flag.")
    workdir = file_io.to_path(options.workdir) if options.workdir else None
    launch_experiment(
        options.config,
        groups["config"],
        workdir,
        groups["distributed"],
        overwrite=options.overwrite,
    )


if __name__ == "__main__":
    cli.define_config_flag()
    flags.DEFINE_string("workdir", None, "The directory or gs:// URL for checkpoints and results.")
    cli.define_overwrite_flag()
    cli.run_command(main, "config", "distributed")
