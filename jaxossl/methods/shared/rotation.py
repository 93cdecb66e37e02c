"""The rotation task (Gidaris et al., 2018): tell by which multiple of 90° an image was rotated."""

ROTATION = "turn"  # the name of its head, which stored models hold
