"""A class from a file of the user's, named as `my_file.py:MyClass`."""

import importlib.util
import sys
from pathlib import Path
from typing import Any

from jaxossl.errors import InputError, unknown_name


def from_file(reference: str, base: type, base_name: str) -> Any:
    """Run the file of `my_file.py:Name` and return its `Name`, which must derive from `base`."""
    file, _, attribute = reference.rpartition(":")
    spec = importlib.util.spec_from_file_location(f"jaxossl_user_{Path(file).stem}", file)
    if not Path(file).is_file() or spec is None or spec.loader is None:
        raise InputError(f"{file} is not a Python file. Write {reference!r} as my_file.py:MyClass.")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    if not hasattr(module, attribute):
        raise unknown_name(f"name in {file}:", attribute, (n for n in vars(module) if n[0] != "_"))
    if not (isinstance(found := getattr(module, attribute), type) and issubclass(found, base)):
        raise InputError(f"{reference} is not a subclass of {base_name}. Make it one.")
    return found
