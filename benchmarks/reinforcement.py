"""Measures environment steps per second on 2-D navigation, for this library and for PyTorch.

python -m benchmarks.reinforcement --peer_python=PYTHON
"""

import sys
import tempfile
from pathlib import Path
from statistics import median

import jax
import numpy as np
from absl import app, flags

import metacurv_jax as mc
from benchmarks import launch, problems
from experiments.builders.input_spec import InputSpec
from experiments.configuration.loading import load_config
from experiments.utils import runtime
from metacurv_jax import rl


def write_reference(path: Path, learner: rl.PolicyLearner) -> None:
    """Writes one task's rollouts and their meta-gradient. Call it under `jax.enable_x64`.

    Args:
        path: The `.npz` file that `benchmarks.torch_navigation` reads.
        learner: The learner of the `navigation` config.
    """
    key = jax.random.key(0)
    task = learner.family(key)
    meta = problems.perturb_meta_params(learner.init(key, task).meta, np.float64)
    batches = jax.jit(learner.collect_rollouts)(meta, task).batch
    support, query = (jax.tree.map(lambda x, i=i: x[i], batches) for i in (slice(1), 1))
    # Move away from the sampling policy, so that the probability ratios and the KL are not trivial.
    meta = problems.perturb_meta_params(meta, np.float64)
    gradient_fn = jax.jit(jax.grad(learner.objective.loss, has_aux=True))
    gradient = problems.to_named_arrays(gradient_fn(meta, mc.Task(support, query), key)[0])
    arrays = problems.to_named_arrays(meta)
    arrays |= {f"gradient/{name}": x for name, x in gradient.items()}
    for step, set_name in enumerate(("support", "query")):
        observations, targets = jax.tree.map(lambda x, step=step: x[step], batches)
        # The fields of `torch_navigation.Rollouts`, in order.
        fields = observations, targets.actions, *targets.policy, targets.advantages.ravel()
        arrays |= {f"{set_name}/{index}": x for index, x in enumerate(fields)}
    np.savez(path, **arrays)


def main(_: list[str]) -> None:
    """Checks the PyTorch peer's gradient, and prints both throughputs over three rounds."""
    runtime.configure_logging()
    config = load_config("navigation")
    learner = problems.make_config_learner(config, InputSpec("environment", (2,)))
    with tempfile.TemporaryDirectory() as directory:
        reference_path = Path(directory) / "reference.npz"
        with jax.enable_x64():
            write_reference(reference_path, learner)
        command = [flags.FLAGS.peer_python, "-m", "benchmarks.torch_navigation"]
        with launch.start_peer([*command, reference_path, str(config.inner.rate)]) as peer:
            library_seconds = []
            for _ in range(3):
                library_seconds.append(launch.time_training("navigation", {}).step_seconds)
                peer.run_timing_round(0)
    # Each task collects rollouts twice: before and after adaptation.
    environment_steps = 2 * config.train.tasks * config.data.shots * learner.family.horizon
    print(f"The meta-gradients agree to {peer.startup_info:.0e}.")
    for name, step_seconds in (("metacurv-jax", library_seconds), ("PyTorch", peer.step_seconds)):
        throughput = environment_steps / median(step_seconds)
        print(f"{name}: {throughput:,.0f} environment steps per second")


if __name__ == "__main__":
    flags.DEFINE_string("peer_python", sys.executable, "The Python executable that has PyTorch.")
    app.run(main)
