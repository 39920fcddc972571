"""The parsing of the commands' flags."""

import shlex

import pytest
from absl import flags

from experiments import cli


def parse_command_line(command_line):
    declared_flags = flags.FlagValues()
    flags.DEFINE_string("workdir", None, "", flag_values=declared_flags)
    flags.DEFINE_bool("report", False, "", flag_values=declared_flags)
    flags.DEFINE_multi_string("runs", None, "", flag_values=declared_flags)
    argv = ["command", *shlex.split(command_line)]
    groups = cli.parse_flags(argv, ("config", "grid", "random", "slurm"), declared_flags)
    return groups | declared_flags.flag_values_dict()


@pytest.mark.parametrize(
    ("command_line", "expected"),
    [
        ("--config.eval.diagnostics", {"config": {"eval.diagnostics": "true"}}),
        (
            "--config.eval.diagnostics --workdir run",
            {"config": {"eval.diagnostics": "true"}, "workdir": "run"},
        ),
        ("--noconfig.eval.ensemble", {"config": {"eval.ensemble": "false"}}),
        ("--config.eval.ensemble false", {"config": {"eval.ensemble": "false"}}),
        ("--config.train.rate -1 --report", {"config": {"train.rate": "-1"}, "report": True}),
        ("--config.data.path=", {"config": {"data.path": ""}}),
        ("--config.seed=1 --config.seed 1", {"config": {"seed": "1"}}),
        ("--grid.method=maml --grid.method=mc2,mc1", {"grid": {"method": "maml,mc2,mc1"}}),
        ("--slurm.setup=a --slurm.setup='b c'", {"slurm": {"setup": "a\nb c"}}),
        ("--slurm.exclusive --noreport", {"slurm": {"exclusive": "true"}, "report": False}),
        ("--runs=a --runs b", {"runs": ["a", "b"]}),
    ],
)
def test_flags_parse_to_expected_values(command_line, expected):
    values = parse_command_line(command_line)
    assert {name: values[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("--config.seed=1 --config.seed=2", "--config.seed is set to both '1' and '2'"),
        ("--random.seed=int:0:3 --random.seed=int:5:9", "--random.seed is set to both"),
        ("--workdir=a --workdir b", "--workdir is set to both 'a' and 'b'"),
        ("--report --noreport", "--report is set to both"),
        ("--config.data.path --report", "--config.data.path needs a value"),
        ("--grid.seed", "--grid.seed needs a value"),
        ("--workdir --report", "--workdir needs a value"),
        ("--workdir=", "--workdir is empty"),
        ("--noconfig.seed", "Only a bare boolean flag can be negated"),
        ("--workdirs=a", "Unknown command line flag 'workdirs'. Did you mean: workdir"),
        ("--distributed.process_id=0", "Unknown command line flag"),
        ("--workdir=a b", "Unexpected argument 'b'"),
    ],
)
def test_ambiguous_or_ineffective_flags_are_rejected(command_line, message):
    with pytest.raises(flags.Error, match=message):
        parse_command_line(command_line)
