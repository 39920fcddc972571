"""Stores small runs of the checkout in the current directory, with its results for each.

    cd CHECKOUT && PYTHONPATH=. python /path/to/generate_runs.py ARCHIVE.zip

`format_1_runs.zip` is the output for commit 427d1ca, with jax 0.10.2 and optax 0.2.9. Never
regenerate it: it stands for the work directories that users already have. Add another archive for a
new format. The script uses only the documented interface, so that it runs on any release.

The archive holds `data/`, `runs/NAME/`, `exports/` and `expected/NAME.json`. The last has the
`predictions`, and the `results` and a sample of the `checkpoint` after resuming to `RESUMED_STEPS`.
"""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
from PIL import Image

from experiments.runs import Run

STORED_STEPS, RESUMED_STEPS = 4, 7
SAMPLES_PER_ARRAY = 16

COMMON = f"""train.steps={STORED_STEPS} train.tasks=2 eval.every=2 eval.episodes=4
    eval.val_episodes=4 execution.cpu_devices=1"""
# Adam would amplify the rounding error of a convolution's bias, whose exact gradient is zero.
IMAGES = """data.path=data/images data.size=16 data.ways=3 data.augment=None model.width=4
    train.optimizer=momentum train.rate=0.01 train.warmup=0"""
# The command, the config and the overrides of each run.
RUNS = {
    # At the config's rates this small model diverges, which amplifies rounding errors.
    "conv4_prototypes": (
        *("main", "folder"),
        f"{IMAGES} train.average=0.5 inner.rate=0.002 train.rate=0.002",
    ),
    "conv4_shot_p": (
        *("main", "folder"),
        f"{IMAGES} model.head=learned shot.pretrain_steps=2 shot.weight=0.1",
    ),
    "shot_p_interrupted": (
        *("main", "folder"),
        f"{IMAGES} data.size=8 model.name=mlp model.head=learned method=mc1 shot.pretrain_steps=4",
    ),
    "resnet12": (
        *("main", "folder"),
        f"{IMAGES} model.name=resnet12 model.width=2 model.head=learned method=layer_lr",
    ),
    "wrn_backbone": ("pretrain", "folder", f"{IMAGES} model.name=wrn model.depth=10 model.width=2"),
    # LEO has 50,000 parameters at any input size, so this run keeps no optimizer moments.
    "leo": (
        *("main", "features:leo"),
        """data.path=data/features.npz data.ways=3 data.queries=2 train.optimizer=sgd
        train.rate=0.1 eval.every=4""",
    ),
    "table_average": (
        *("main", "table"),
        """data.path=data/table.csv model.width=4 method=meta_sgd inner.steps=2 inner.per_step=true
        train.average=0.5 train.clip_value=1 train.weight_decay=0.1 train.schedule=cosine
        train.rate=0.01""",
    ),
    "navigation": ("main", "navigation", "model.width=4 data.shots=4"),
}
# The support set and the queries, by `data.name`.
PREDICTION_INPUTS = {
    "folder": ("data/support", "data/queries"),
    "features": ("data/support.npz", "data/queries.npz"),
    "table": ("data/support.csv", "data/queries.csv"),
}
EXPORTED_RUNS = ("conv4_prototypes", "table_average")

# Sends SIGTERM at the second record of metrics.jsonl, which the first validation writes.
INTERRUPTED_MAIN = """
import itertools, os, runpy, signal, sys
counter = itertools.count(1)
def send_signal(event, args):
    if event == "open" and str(args[0]).endswith("metrics.jsonl") and args[1] == "a":
        if next(counter) == 2:
            os.kill(os.getpid(), signal.SIGTERM)
sys.addaudithook(send_signal)
runpy.run_module("experiments.main", run_name="__main__")
"""


def write_data():
    generator = np.random.default_rng(0)
    patterns = np.kron(generator.uniform(60, 195, (12, 4, 4, 3)), np.ones((2, 2, 1)))
    for name, class_count, count in (("images", 12, 5), ("support", 3, 2), ("queries", 3, 1)):
        for label, index in np.ndindex(class_count, count):
            path = Path(f"data/{name}/class_{label}/{index}.png")
            path.parent.mkdir(parents=True, exist_ok=True)
            pixels = patterns[label] + generator.uniform(-60, 60, (8, 8, 3))
            Image.fromarray(pixels.astype(np.uint8)).save(path)
    centers = generator.normal(3, 2, (12, 6))
    for name, class_count, count in (("features", 12, 4), ("support", 3, 2), ("queries", 3, 1)):
        labels = np.repeat(np.arange(class_count), count)
        features = generator.normal(centers[labels]).astype(np.float32)
        np.savez(f"data/{name}.npz", x=features, y=labels)
    for name, task_count, count in (("table", 10, 10), ("support", 1, 5), ("queries", 1, 3)):
        tasks = np.repeat(np.arange(task_count), count)
        mass, age = generator.normal((70, 40), (10, 5), (len(tasks), 2)).T
        rows = np.column_stack([tasks, mass, age, mass * (1 + tasks / 10) - age])
        np.savetxt(
            f"data/{name}.csv", rows, "%.4g", ",", header="task,mass,age,target", comments=""
        )


def run_training(name, workdir, extra_overrides="", *, interrupt=False):
    program, config, overrides = RUNS[name]
    flags = [f"--config.{item}" for item in f"{COMMON} {overrides} {extra_overrides}".split()]
    launcher = ["-c", INTERRUPTED_MAIN] if interrupt else ["-m", f"experiments.{program}"]
    command = [sys.executable, *launcher, f"--config={config}", f"--workdir={workdir}", *flags]
    status = subprocess.run(command).returncode
    assert status == (128 + signal.SIGTERM if interrupt else 0), (name, status)


def list_checkpoints(workdir):
    return sorted(workdir.glob("checkpoints/*"), key=lambda path: int(path.name))


def read_latest_checkpoint(workdir):
    """Returns the arrays by stored key, except the checksum, as Orbax alone reads them."""
    metadata_path = next(list_checkpoints(workdir)[-1].rglob("_METADATA"))
    arrays = ocp.PyTreeCheckpointer().restore(metadata_path.parent.resolve())
    return {key: np.asarray(array) for key, array in arrays.items() if key != "checksum"}


def sample_array(array):
    """Returns at most `SAMPLES_PER_ARRAY` evenly spaced elements."""
    indices = np.linspace(0, array.size - 1, min(array.size, SAMPLES_PER_ARRAY)).astype(int)
    return array.ravel()[indices]


def predict(name, workdir):
    run = Run(workdir)
    support, queries = PREDICTION_INPUTS[run.config.data.name]
    predictor = run.adapt(support)
    if name in EXPORTED_RUNS:
        predictor.export(f"exports/{name}")
    return {"labels": predictor.labels, "outputs": predictor(queries).tolist()}


def store_run(name, resumed_workdir):
    workdir, expected = Path("runs", name), {}
    run_training(name, workdir, interrupt=name == "shot_p_interrupted")
    # The name of an event file contains the host name.
    for path in [workdir / "events", *list_checkpoints(workdir)[:-1]]:
        shutil.rmtree(path)
    for path in workdir.rglob("commit_success.txt"):  # Orbax writes an absolute path into it.
        path.write_text(path.read_text().replace(f"{Path.cwd()}/", ""))
    if name not in ("shot_p_interrupted", "wrn_backbone", "navigation"):
        expected["predictions"] = predict(name, workdir)
    shutil.copytree(workdir, resumed_workdir)
    run_training(name, resumed_workdir, f"train.steps={RESUMED_STEPS}")
    if (results_path := resumed_workdir / "results.json").exists():
        expected["results"] = json.loads(results_path.read_text())
    expected["checkpoint"] = {
        key: sample_array(array).tolist()
        for key, array in read_latest_checkpoint(resumed_workdir).items()
        if key.startswith("state.")
    }
    Path(f"expected/{name}.json").write_text(json.dumps(expected))


def main(archive_path):
    os.environ["PYTHONPATH"] = str(Path.cwd())
    jax.config.update("jax_traceback_in_locations_limit", 0)  # Keeps paths out of the exports.
    with tempfile.TemporaryDirectory() as root, contextlib.chdir(root):
        os.environ["XDG_CACHE_HOME"] = f"{root}/cache"
        for directory in ("expected", "exports"):
            Path(directory).mkdir()
        write_data()
        for name in RUNS:
            store_run(name, Path("resumed", name))
        with zipfile.ZipFile(archive_path, "w", zipfile.ZIP_DEFLATED, compresslevel=9) as archive:
            for directory in ("data", "runs", "exports", "expected"):
                for path in sorted(filter(Path.is_file, Path(directory).rglob("*"))):
                    archive.write(path)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
