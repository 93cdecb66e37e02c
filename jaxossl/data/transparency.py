"""What goes behind the transparent parts of an image."""

import numpy as np
from PIL import Image

BACKDROPS = (255, 0, 128)  # grey levels, in order of preference
LEAST_CONTRAST = 32
MOST_LOST = 0.2  # the share of the outline that may vanish


def on_backdrop(image: Image.Image, level: int) -> Image.Image:
    backdrop = Image.new("RGBA", image.size, (level, level, level, 255))
    return Image.alpha_composite(backdrop, image.convert("RGBA"))


def on_contrasting_backdrop(image: Image.Image) -> Image.Image:
    """On white, or on black or grey where white would hide the content's outline."""
    image = image.convert("RGBA")
    alpha = np.asarray(image.getchannel("A"))
    if (opacity := int(alpha.max())) == alpha.min():  # so the channel says nothing about shape
        return image
    if opacity < 255:  # such as a mask of 0 and 1
        alpha = np.rint(alpha * (255 / opacity)).astype(np.uint8)
        image.putalpha(Image.fromarray(alpha))

    around = np.pad(alpha, 1, "edge")
    clearest = np.minimum(
        np.minimum(around[:-2, 1:-1], around[2:, 1:-1]),
        np.minimum(around[1:-1, :-2], around[1:-1, 2:]),
    )
    outline = alpha > clearest
    shades = np.asarray(image.convert("L"))[outline].astype(int)
    weights = alpha[outline] - clearest[outline]
    lost = [
        np.average(abs(shades - level) < LEAST_CONTRAST, weights=weights) for level in BACKDROPS
    ]
    return on_backdrop(image, BACKDROPS[np.maximum(lost, MOST_LOST).argmin()])
