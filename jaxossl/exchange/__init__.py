"""Models and splits on their way to and from other programs."""
