from tests.helpers import run_python

PRINT_IMPORT_SIDE_EFFECTS = """
import sys
from jax._src import xla_bridge
import metacurv_jax

lazy_modules = {"tensorflow", "orbax", "matplotlib", "experiments", "flax.nnx", "equinox"}
lazy_modules |= {"metacurv_jax.data", "metacurv_jax.models"}
print(xla_bridge.backends_are_initialized(), lazy_modules & set(sys.modules))
"""


def test_import_initializes_no_backend_and_loads_no_lazy_module():
    stdout, _ = run_python("-c", PRINT_IMPORT_SIDE_EFFECTS)
    assert stdout == "False set()\n"
