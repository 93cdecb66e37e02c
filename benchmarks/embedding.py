"""Photos a second from files to features, beside PyTorch on the same CPU, as one line of JSON.

    python benchmarks/embedding.py PHOTOS [--backbone NAME] [--count 400]

Both sides decode, resize and run the model in float32, after a warm-up and with loaded weights.
Ours also hashes each file and fills an empty cache. PyTorch runs transformers' model while
threads decode ahead, with the batch size that a short trial finds fastest.
"""

import argparse
import itertools
import json
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from jaxossl.data import open_source
from jaxossl.frozen import embed_source
from jaxossl.models.pretrained import DEFAULT_BACKBONE, load_pretrained
from jaxossl.threads import worker_count

WARM_UP = 32


def read_photo(file, pretrained):
    """The usual torchvision pipeline in Pillow: resize the shorter side, crop, standardise."""
    image = ImageOps.exif_transpose(Image.open(file)).convert("RGB")
    size, crop = pretrained.format.size, pretrained.published_crop
    sides = [round(size / crop) * side // min(image.size) for side in image.size]
    left, top = ((side - size) // 2 for side in sides)
    image = image.resize(sides, Image.Resampling.BICUBIC).crop((left, top, left + size, top + size))
    return (np.asarray(image, np.float32) / 255 - pretrained.mean) / pretrained.std


def timed(function, *arguments):
    start = time.perf_counter()
    return function(*arguments), time.perf_counter() - start


def with_jaxossl(files, pretrained):
    def embed(files):
        with tempfile.TemporaryDirectory() as os.environ["JAXOSSL_CACHE"]:
            return embed_source(
                open_source(list(map(Path, files)), labeled=False), pretrained
            ).images

    embed(files[:WARM_UP])
    return timed(embed, files)


def with_pytorch(files, pretrained, name):
    import torch
    import transformers

    model = (
        transformers.AutoModel.from_pretrained(name).eval().to(memory_format=torch.channels_last)
    )
    torch.set_num_threads(worker_count())

    @torch.inference_mode()
    def forward(photos):
        output = model(torch.from_numpy(np.stack(photos)).permute(0, 3, 1, 2))
        pooled = model.config.model_type == "resnet"
        return (output.pooler_output.flatten(1) if pooled else output[0][:, 0]).numpy().copy()

    def embed(files, batch):
        with ThreadPoolExecutor(worker_count()) as workers:
            photos = workers.map(read_photo, files, itertools.repeat(pretrained))
            batches = (list(itertools.islice(photos, batch)) for _ in range(0, len(files), batch))
            return np.concatenate([forward(photos) for photos in batches])

    embed(files[:4], 4)
    batch = min((4, 32), key=lambda batch: timed(embed, files[:WARM_UP], batch)[1])
    return timed(embed, files, batch)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--backbone", default=DEFAULT_BACKBONE, help="in transformers' layout")
    parser.add_argument("--count", type=int, default=400)
    options = parser.parse_args()

    files = open_source(options.photos, labeled=False).files[: options.count]
    pretrained = load_pretrained(options.backbone).as_published()

    theirs, their_seconds = with_pytorch(files, pretrained, options.backbone)
    ours, our_seconds = with_jaxossl(files, pretrained)
    cosines = (ours * theirs).sum(1) / np.linalg.norm(ours, axis=1) / np.linalg.norm(theirs, axis=1)
    result = {
        "backbone": options.backbone,
        "photos": len(files),
        "cores": worker_count(),
        "jaxossl_per_second": round(len(files) / our_seconds, 1),
        "pytorch_per_second": round(len(files) / their_seconds, 1),
        "least_cosine": round(float(cosines.min()), 5),
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
