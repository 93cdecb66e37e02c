"""The frozen mode: embed each image once, then screen and self-train on the features."""
