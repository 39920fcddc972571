"""Adapts a trained run to labeled examples, and writes predictions as CSV to standard output.

python -m experiments.predict --workdir=runs/mine --support=DIR --query=DIR

Without --workdir, it classifies images by logistic regression on a pretrained backbone's features.
"""

if __name__ == "__main__":  # Before the slow imports.
    from experiments.utils.garbage_collection import reduce_collection_frequency

    reduce_collection_frequency()

from absl import flags

from experiments import cli
from experiments.run_prediction import write_predictions


def main(_: cli.FlagGroups) -> None:
    """Writes the predictions or the export that the flags request."""
    if not (flags.FLAGS.query or flags.FLAGS.export):
        raise ValueError("No output is requested. Set --query, --export or both.")
    options = flags.FLAGS
    if options.overwrite and not options.export:
        raise ValueError(
            "--overwrite has no effect without --export, because predictions go to standard "
            "output. Remove it."
        )
    write_predictions(
        options.workdir,
        options.support,
        options.query,
        options.export,
        backbone=options.backbone,
        overwrite=options.overwrite,
    )


if __name__ == "__main__":
    flags.DEFINE_string("workdir", None, "The work directory of a trained run, if there is one.")
    flags.DEFINE_string(
        "backbone",
        None,
        "A Hugging Face name or a directory, in place of the default or the run's.",
    )
    flags.DEFINE_string(
        "support",
        None,
        "A directory with a subdirectory for each class, an .npz file with x and y, or a table.",
        required=True,
    )
    flags.DEFINE_string(
        "query", None, "An image, a directory of images, an .npz file with x, or a table."
    )
    flags.DEFINE_string("export", None, "The file for the adapted model, in jax.export's format.")
    cli.define_overwrite_flag()
    cli.run_command(main)
