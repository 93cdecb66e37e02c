"""From scores to decisions, for every method: the cutoff, the unknown share and `p_correct`.

calibrate.py is the place to start. docs/calibration.md has the reasons.
"""
