"""The properties that keep a launch with warm caches short."""

import json

import pytest

from tests.helpers import run_python

PRINT_PROGRAM_DIGESTS = """
import hashlib, jax
import metacurv_jax as mc
from metacurv_jax.models import Conv4
from tests.helpers import KEY, make_classification_task, stack_trees

method = mc.method("mc2", head="prototypes")
learner = mc.build(Conv4(None, width=2), mc.cross_entropy, method, ways=3)
task = make_classification_task((16, 16, 1))
init = jax.jit(learner.init).lower(KEY, task)
step = jax.jit(learner.step).lower(init.out_info, stack_trees([task]), KEY)
print([hashlib.sha256(program.as_text().encode()).hexdigest() for program in (init, step)])
"""
PRINT_IMPORTED_MODULES = """
import gc, json, sys
threshold = gc.get_threshold()
import experiments.main, experiments.predict
assert gc.get_threshold() == threshold, "Only running a command may configure the collector."
print(json.dumps(list(sys.modules)))
"""


@pytest.mark.slow
def test_programs_do_not_depend_on_the_hash_seed():
    digests = {run_python("-c", PRINT_PROGRAM_DIGESTS, PYTHONHASHSEED=seed)[0] for seed in "12"}
    assert len(digests) == 1


def test_commands_defer_slow_imports():
    slow_modules = {"chardet", "h5py", "matplotlib", "orbax.checkpoint", "pooch", "pyarrow"}
    slow_modules |= {"scipy.special", "tensorboardX", "tensorstore"}
    imported_modules = set(json.loads(run_python("-c", PRINT_IMPORTED_MODULES)[0]))
    assert slow_modules & imported_modules == set()
