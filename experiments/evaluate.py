"""Tests a stored run again, with other `eval` keys, without modifying its work directory.

python -m experiments.evaluate --workdir=runs/mini --config.eval.shots=5 \\
    --config.eval.data.name=cub --config.eval.data.path=DIR --output=cub.json

docs/configuration.md describes the keys.
"""

from absl import flags

from experiments import cli
from experiments.run_evaluation import print_evaluation


def main(groups: cli.FlagGroups) -> None:
    """Tests the run of the flags. `groups` has the overrides under `config`."""
    options = flags.FLAGS
    if options.overwrite and not options.output:
        raise ValueError("--overwrite has no effect without --output. Add it, or remove the flag.")
    print_evaluation(options.workdir, groups["config"], options.output, overwrite=options.overwrite)


if __name__ == "__main__":
    flags.DEFINE_string("workdir", None, "The work directory of a trained run.", required=True)
    flags.DEFINE_string("output", None, "A JSON file for the results.")
    cli.define_overwrite_flag()
    cli.run_command(main, "config")
