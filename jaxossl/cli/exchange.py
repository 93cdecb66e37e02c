"""Commands that move models in and out: export, import and crosscheck."""

COMMANDS: dict = {}
