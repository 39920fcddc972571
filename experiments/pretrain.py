"""Trains a backbone to classify the training classes, and writes every image's features.

    python -m experiments.pretrain --config=miniimagenet:backbone --config.data.path=DIR \\
        --workdir=runs/backbone
    python -m experiments.main --config=features --config.data.path=runs/backbone/features.npz

A step has `train.tasks` batches, each with one image from each of up to 32 classes.
The checkpoint is chosen by nearest-mean accuracy on episodes of the validation classes.
"""

from absl import flags

from experiments import cli
from experiments.builders.key_effects import check_config_effects
from experiments.configuration.loading import load_config
from experiments.loops.backbone import pretrain_backbone
from experiments.utils import file_io, runtime


def main(groups: cli.FlagGroups) -> None:
    """Pretrains the backbone of the flags. `groups` has the overrides under `config`."""
    config_name, overrides = flags.FLAGS.config, groups["config"]
    config = load_config(config_name, overrides)
    runtime.start_jax(config)
    workdir = file_io.to_path(flags.FLAGS.workdir)
    config = check_config_effects(config_name, overrides, config, workdir, program="pretrain")
    print(f"Wrote {pretrain_backbone(config, workdir, overwrite=flags.FLAGS.overwrite)}")


if __name__ == "__main__":
    cli.define_config_flag()
    flags.DEFINE_string(
        "workdir", None, "The directory for checkpoints and features.npz.", required=True
    )
    cli.define_overwrite_flag()
    cli.run_command(main, "config")
