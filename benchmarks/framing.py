"""Ways to bring a whole photo into DINOv2-small's square, against the centre crop.

    python benchmarks/framing.py CLOTHING/train --per-class 70 --labels 10 [--wide 3]
    python benchmarks/framing.py CALTECH --every 4 --per-class 24 --labels 3 [--wide 3]

Each folder holds CLASS/*. Embedding runs in transformers, which takes token grids of any shape,
and in bfloat16. A draw takes 60% of the classes as known, and scores the photos that it leaves
unlabeled.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from sklearn.metrics import roc_auc_score
from transformers import AutoModel

from jaxossl.data.images import PADDING, ImageFormat, conform
from jaxossl.frozen import fit_frozen
from jaxossl.models.pretrained import DEFAULT_BACKBONE, IMAGENET_MEAN, IMAGENET_STD

SIDE, PATCH, BICUBIC = 224, 14, Image.Resampling.BICUBIC


def padded(photo, mode):
    sides = [max(1, round(SIDE * side / max(photo.size))) for side in photo.size]
    margins = [((SIDE - side) // 2, (SIDE - side + 1) // 2) for side in reversed(sides)]
    planes = np.asarray(photo.resize(sides, BICUBIC)).transpose(2, 0, 1)
    fills = [{"constant_values": grey} if mode == "constant" else {} for grey in PADDING]
    return np.dstack([np.pad(p, margins, mode, **f) for p, f in zip(planes, fills, strict=True)])


def on_own_grid(photo):
    rows = max(1, round(SIDE / PATCH * (photo.height / photo.width) ** 0.5))
    return np.asarray(photo.resize(((SIDE // PATCH) ** 2 // rows * PATCH, rows * PATCH), BICUBIC))


WAYS = {
    "centre crop": lambda photo: conform(photo, ImageFormat(SIDE, 3, crop=0.875)),
    "half squashed, padded": lambda photo: conform(photo, ImageFormat(SIDE, 3, pad=True)),
    "squashed": lambda photo: conform(photo, ImageFormat(SIDE, 3)),
    "padded with grey": lambda photo: padded(photo, "constant"),
    "padded with the edge": lambda photo: padded(photo, "edge"),
    "token grid of its shape": on_own_grid,
}


def widened(photo, aspect, seed):
    """The photo at one end, and the rest filled with reflections of its edge."""
    pixels = np.asarray(photo.resize((round(photo.width * SIDE / photo.height), SIDE), BICUBIC))
    own, is_left = pixels.shape[1], np.random.default_rng(seed).integers(2)
    width, edge = max(own, aspect * SIDE), pixels[:, -12:] if is_left else pixels[:, :12]
    wide = np.pad(edge, ((0, 0), (0, width), (0, 0)), "symmetric")[:, :width]
    wide[:, np.s_[:own] if is_left else np.s_[-own:]] = pixels
    return Image.fromarray(wide)


def embed(model, pixels):
    scaled = ((pixels / 255 - IMAGENET_MEAN) / IMAGENET_STD).astype(np.float32)
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        features = model(torch.from_numpy(scaled).permute(2, 0, 1)[None]).pooler_output[0].float()
    return (features / features.norm()).numpy()


def accuracy_and_auroc(features, classes, labels, seed):
    rng, names = np.random.default_rng(seed), np.unique(classes)
    known = list(rng.choice(names, round(0.6 * len(names)), replace=False))
    truth = np.array([known.index(name) if name in known else -1 for name in classes])
    labeled = np.concatenate(
        [rng.permutation(np.flatnonzero(classes == k))[:labels] for k in known]
    )
    pool, pool_truth = np.delete(features, labeled, 0), np.delete(truth, labeled)
    fit = fit_frozen(features[labeled], truth[labeled], pool, np.zeros(len(pool), bool), seed)
    logits, scores = fit.apply(pool)
    is_right = logits.argmax(1) == pool_truth
    return is_right[pool_truth >= 0].mean(), roc_auc_score(pool_truth < 0, scores)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    for name, default in {
        "every": 1,
        "per-class": 70,
        "labels": 10,
        "wide": 0,
        "draws": 30,
    }.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()

    folders = sorted(options.photos.iterdir())[:: options.every]
    files = [file for folder in folders for file in sorted(folder.iterdir())[: options.per_class]]
    photos = [Image.open(file).convert("RGB") for file in files]
    classes = np.array([file.parent.name for file in files])
    if options.wide:  # every second photo, to save time
        photos = [widened(photos[row], options.wide, row) for row in range(0, len(photos), 2)]
        classes = classes[::2]
    model = AutoModel.from_pretrained(DEFAULT_BACKBONE).eval()
    print("| DINOv2-small sees | Accuracy | AUROC |\n|---|---|---|")
    for name, frame in WAYS.items():
        features = np.stack([embed(model, frame(photo)) for photo in photos])
        draws = [
            accuracy_and_auroc(features, classes, options.labels, seed)
            for seed in range(options.draws)
        ]
        print("| {} | {:.1f} | {:.1f} |".format(name, *100 * np.mean(draws, 0)), flush=True)


if __name__ == "__main__":
    main()
