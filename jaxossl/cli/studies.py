"""Commands for many runs: sweep and report."""

COMMANDS: dict = {}
