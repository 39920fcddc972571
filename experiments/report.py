"""Writes a self-contained HTML report for one or several runs.

python -m experiments.report --runs=runs/first --runs=runs/second --output=report.html
"""

from absl import flags

from experiments import cli
from experiments.reporting.html_report import write_report
from experiments.runs import Run
from experiments.utils import runtime


def main(_: cli.FlagGroups) -> None:
    """Writes the report that the flags request."""
    options = flags.FLAGS
    runtime.start_jax(Run(options.runs[0]).config)
    print(f"Wrote {write_report(options.runs, options.output, overwrite=options.overwrite)}")


if __name__ == "__main__":
    flags.DEFINE_multi_string("runs", None, "A work directory. It can be repeated.", required=True)
    flags.DEFINE_string("output", "report.html", "The HTML file to write.")
    cli.define_overwrite_flag()
    cli.run_command(main)
