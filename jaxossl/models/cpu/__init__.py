"""The forms in which XLA convolves fastest on a CPU. They change results only in rounding."""
