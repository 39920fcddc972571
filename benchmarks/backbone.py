"""Compares the encoding of images with that of `transformers` on PyTorch, in float32 on a CPU.

python -m benchmarks.backbone
"""

import functools
from statistics import median

import numpy as np
from absl import app, flags

from benchmarks import markdown
from benchmarks.timing import measure_seconds
from experiments.builders.image_encoder import ImageEncoder
from metacurv_jax.models import load_backbone

FLAGS = flags.FLAGS
PEER_BATCH_SIZES = (8, 32)
ROUND_COUNT = 3


def compare_encoders(name: str, size: int, image_count: int) -> tuple[float, float]:
    """Times both encoders in alternating rounds.

    Args:
        name: The backbone's name or directory.
        size: The height and width of an image.
        image_count: The number of random images.

    Returns:
        The median seconds per image of this library, and of the peer at its fastest batch size.
    """
    import torch
    import transformers

    images = np.random.default_rng(0).integers(256, size=(image_count, size, size, 3), dtype="u1")
    pixels = torch.tensor(images / np.float32(255)).permute(0, 3, 1, 2)
    encoder = ImageEncoder(load_backbone(name, size), block_count=0)
    model = transformers.AutoModel.from_pretrained(name).eval()

    @torch.inference_mode()
    def encode_with_peer(batch_size: int) -> None:
        for batch in pixels.split(batch_size):
            model(batch)

    cases = [lambda: encoder.encode(images)]
    cases += [functools.partial(encode_with_peer, batch_size) for batch_size in PEER_BATCH_SIZES]
    for case in cases:
        case()
    rounds = [[measure_seconds(case) for case in cases] for _ in range(ROUND_COUNT)]
    seconds, *peer_seconds = (median(times) / image_count for times in zip(*rounds, strict=True))
    return seconds, min(peer_seconds)


def main(_: list[str]) -> None:
    """Prints a row for each image size."""
    markdown.print_header("Size", "metacurv-jax (ms)", "PyTorch (ms)", "Speed-up")
    for size in FLAGS.sizes:
        seconds, peer_seconds = compare_encoders(FLAGS.backbone, size, FLAGS.image_count)
        times = (f"{1e3 * value:.1f}" for value in (seconds, peer_seconds))
        markdown.print_row(size, *times, f"{peer_seconds / seconds:.2f}x")


if __name__ == "__main__":
    flags.DEFINE_string("backbone", "facebook/dinov2-small", "The backbone's name or directory.")
    flags.DEFINE_multi_integer("sizes", [112, 168, 224], "The image sizes, in pixels.")
    flags.DEFINE_integer("image_count", 32, "The number of images in a round.", lower_bound=1)
    app.run(main)
