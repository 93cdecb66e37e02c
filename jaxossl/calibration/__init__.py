"""From scores to decisions: the cutoff for unknown images, and the pool's unknown share."""
