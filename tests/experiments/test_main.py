"""The error messages of the command `experiments.main`."""

from tests.helpers import ROOT, run_python


def test_invalid_flag_prints_one_line_and_creates_no_workdir(tmp_path):
    flags = "--config.metod", "maml", "--config=sinusoid", f"--workdir={tmp_path}/run"
    _, stderr = run_python("-m", "experiments.main", *flags, status=1)
    assert stderr == "Error: There is no config key metod. Did you mean method?\n"
    assert not (tmp_path / "run").exists()


def run_data_plugin(directory, expression):
    """Launches a run whose data plug-in evaluates `expression`, and returns its error output."""
    source = f"import jax.numpy as jnp\ndef load(): return {expression}"
    (directory / "failing_data.py").write_text(source)
    command = "-m", "experiments.main", "--config=sinusoid", "--config.data.name=failing_data:load"
    return run_python(*command, status=1, PYTHONPATH=f"{ROOT}:{directory}")[1]


def test_failed_allocation_reports_the_keys_that_save_memory(tmp_path):
    # 4e14 bytes exceed the address space, so XLA fails without using the machine's memory.
    stderr = run_data_plugin(tmp_path, "jnp.zeros((10**7, 10**7)).block_until_ready()")
    assert "Traceback" not in stderr
    assert "execution.chunk=1" in stderr.splitlines()[-1]


def test_bug_in_a_plugin_shows_its_traceback(tmp_path):
    stderr = run_data_plugin(tmp_path, "int('text')")
    assert 'failing_data.py", line 2' in stderr and "ValueError" in stderr.splitlines()[-1]


def test_help_lists_the_shipped_configs_and_locates_the_keys():
    stdout, _ = run_python("-m", "experiments.main", "--help", status=1)
    assert all(text in stdout for text in ("omniglot", "docs/configuration.md", "overwrite"))
