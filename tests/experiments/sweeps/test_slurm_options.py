"""The conversion of `--slurm` flags."""

import pytest

from experiments.sweeps.slurm_options import parse_minutes, parse_slurm_options


@pytest.mark.parametrize(
    ("text", "expected_minutes"),
    [
        ("90", 90),
        ("10:30", 11),
        ("2:00:00", 120),
        ("2-0", 2880),
        ("1-02:30", 1590),
        ("1-02:30:01", 1591),
        ("UNLIMITED", 0),
    ],
)
def test_each_time_format_gives_whole_minutes(text, expected_minutes):
    assert parse_minutes(text) == expected_minutes


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("setup", "module load a,b\n[ -f x ] && . x", ["module load a,b", "[ -f x ] && . x"]),
        ("teardown", '["echo a", "echo b"]', ["echo a", "echo b"]),
        ("srun_args", "-l --comment='a b'\n['-v']", ["-l", "--comment=a b", "-v"]),
        ("additional_parameters", "a-b=x=1,2\nrequeue", {"a-b": "x=1,2", "requeue": True}),
        ("additional_parameters", '{"nice": 5}', {"nice": 5}),
        ("use_srun", "false", False),
    ],
)
def test_option_gets_the_type_that_submitit_requires(name, text, expected):
    assert parse_slurm_options({name: text})[name] == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"time": "2h"}, "--slurm.time must be MINUTES"),
        ({"time": "1:00"}, "would never train"),
        ({"nodes": "2"}, "A trial is one process"),
        ({"srun_args": "-l", "use_srun": "false"}, "srun_args has no effect"),
        ({"additional_parameters.time": "2:00:00"}, "only as --slurm.time"),
        ({"additional_parameters": "a b"}, "must be NAME=VALUE"),
    ],
)
def test_invalid_or_ineffective_option_is_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        parse_slurm_options(options)
