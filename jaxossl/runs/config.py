"""The request for a run: defaults, then a config file, then flags."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import yaml

from jaxossl import catalog, settings
from jaxossl.augment.symmetry import Turns
from jaxossl.data import Protocol
from jaxossl.errors import InputError, cause, unknown_name
from jaxossl.runs import objects
from jaxossl.runs.record import RECORD
from jaxossl.settings import Count, Positive

SHIPPED = Path(__file__).parents[1] / "configs"
LENGTHS = ("steps", "images", "minutes")
OBJECTS = ("own_method", "own_backbone")  # the fields of a config that no file can hold


@dataclass(frozen=True, kw_only=True)
class Config:
    """What docs/configuration.md describes. None leaves the choice to the run."""

    method: str = catalog.DEFAULT
    backbone: str | None = None
    frozen: bool | None = None
    image_size: int | None = None
    steps: int | Literal["paper"] | None = None
    images: int | None = None
    minutes: Positive | None = None
    batch_scale: Positive | None = None
    recipe: Literal["shared", "paper"] | None = None
    optimizer: Literal["method", "muon", "sgd", "fine-tune"] | None = None
    fine_tune_rate: Positive = 3e-5
    mirror: bool | None = None
    turns: Turns | None = None
    seed: Count = 0
    compare: bool = False
    checkpoint_seconds: float = 15.0
    protocol: Protocol | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)  # those of `method`
    # What `fit` got in place of names. `method` and `backbone` then hold names made for these.
    own_method: Any = None  # a Method or its class
    own_backbone: Any = None  # a Flax module

    def build_method(self) -> Any:
        method = catalog.method_class(self.method) if self.own_method is None else self.own_method
        cls = objects.class_of(method)
        published = catalog.PAPER_SETTINGS.get(self.method, {}) if self.recipe == "paper" else {}
        values = settings.checked(cls, {**published, **self.settings}, f"setting of {self.method}")
        try:
            if method is cls:
                return cls(**values)
            return replace(method, **values) if values else method
        except TypeError as error:  # a field without a default, or no `stages`
            raise InputError(
                f"Cannot make the method {cls.__name__} ({cause(error)}). Give it what it lacks."
            ) from error

    def choose_optimizer(self, pretrained: bool) -> str:
        """The setting `optimizer`, or else the one that the recipe and the backbone call for."""
        if self.optimizer is not None:
            return self.optimizer
        if self.recipe == "paper":  # the papers train their labels-only baseline with SGD
            return "sgd" if self.method == catalog.LABELS_ONLY else "method"
        if pretrained:
            return "fine-tune"
        return "muon" if self.recipe == "shared" else "method"


KEYS = [key for key in settings.keys_of(Config) if key not in OBJECTS]


def read_yaml(name: str | Path, kind: str = "config") -> dict[str, Any]:
    """The mapping in a YAML file, or in a shipped one such as `paf/cifar10`."""
    path = Path(name)
    if not path.is_file():
        shipped = {
            p.relative_to(SHIPPED).with_suffix("").as_posix(): p for p in SHIPPED.rglob("*.yaml")
        }
        key = path.as_posix().removeprefix("configs/").removesuffix(".yaml")
        if key not in shipped:
            raise unknown_name(f"file or shipped {kind}", str(name), shipped)
        path = shipped[key]
    try:
        content = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError as error:
        raise InputError(f"{name} is not valid YAML: {error}") from error
    if not isinstance(content, dict):
        raise InputError(f"{name} must hold lines of `key: value`. See docs/configuration.md.")
    return content


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """`--set` arguments as a mapping; each value is read as YAML."""
    values = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals:
            raise InputError(f"--set {assignment!r} has no value. Write it as KEY=VALUE.")
        try:
            values[key.strip()] = yaml.safe_load(text)
        except yaml.YAMLError as error:
            raise InputError(f"The value of --set {assignment!r} is not valid YAML.") from error
    return values


def resolve(name: str | Path | None, overrides: Mapping[str, Any]) -> Config:
    """The config `name` with `overrides`, whose keys are the run's, the method's or the protocol's.

    A key may say whose it is: `protocol.mismatch`, `paf.threshold`. The overrides `method` and
    `backbone` may be Python objects.
    """
    values = {} if name is None else read_yaml(name)
    values.pop("kernels", None)  # a setting in the stored configs of 0.2.0, which changed no model
    planned = values.pop(RECORD, None) is not None
    for key in values:
        if key not in KEYS:
            raise unknown_name("config key", str(key), KEYS)
    if any(overrides.get(key) is not None for key in LENGTHS):
        values, planned = values | dict.fromkeys(LENGTHS), False
    method, own_method, own = _method(overrides.get("method"), values)
    protocol = _mapping(values, "protocol")

    cls = catalog.method_class(method) if own_method is None else own_method
    targets = {key: (own, key) for key in settings.keys_of(cls)}
    targets |= {f"{method}.{key}": target for key, target in targets.items()}
    for key in settings.keys_of(Protocol) if protocol else ():
        targets = {key: (protocol, key), f"protocol.{key}": (protocol, key)} | targets
    targets |= {key: (values, key) for key in KEYS if key not in ("protocol", "settings")}
    for key, value in overrides.items():
        if not protocol and key.removeprefix("protocol.") in set(settings.keys_of(Protocol)) - set(
            targets
        ):
            raise InputError(f"{key} belongs to a protocol. Give a config, such as paf/cifar10.")
        if key not in targets:
            raise unknown_name("setting", key, (k for k in targets if ("." in k) == ("." in key)))
        section, field_name = targets[key]
        section[field_name] = value

    values |= {"method": method, "own_method": own_method, "settings": own}
    values |= {"protocol": _protocol(protocol), **_backbone(values.get("backbone"))}
    config = settings.build(Config, values, "config key")
    if planned:  # its steps stand, and its images still set the length of a labels-only training
        config = replace(config, minutes=None)
    elif len(given := [key for key in LENGTHS if getattr(config, key) is not None]) > 1:
        raise InputError(f"{' and '.join(given)} each set the run's length. Give only one.")
    config.build_method()
    return config


def _method(given: Any, values: Mapping[str, Any]) -> tuple[str, Any, dict[str, Any]]:
    """The method's name, the user's own object for it if any, and its settings so far."""
    by_method = _mapping(values, "settings")
    for other in by_method:
        if ":" not in other and other not in catalog.METHODS:
            raise unknown_name("method under `settings`", other, catalog.METHODS)
    if given is None or isinstance(given, str):
        name = str(given or values.get("method", Config.method))
        objects.check_given("method", name)
        name = name if ":" in name else name.lower()
        return name, None, _mapping(by_method, name)

    name = objects.method_name(given)
    own_method = None if name in catalog.METHODS else given
    if isinstance(given, type):
        return name, own_method, _mapping(by_method, name)
    # An instance brings all of its settings, so those of the file do not count.
    if own_method is not None:
        return name, own_method, {}
    defaults, fields = objects.fields_of(type(given)()), objects.fields_of(given)
    return name, None, {key: value for key, value in fields.items() if value != defaults[key]}


def _backbone(given: Any) -> dict[str, Any]:
    """The fields `backbone` and `own_backbone`."""
    if not callable(given):  # a name, or a wrong value that the config's own check refuses
        objects.check_given("backbone", given)
        return {"backbone": given}
    module = objects.as_backbone(given)
    return {"backbone": objects.PREFIX + objects.describe(module), "own_backbone": module}


def _mapping(values: Mapping[str, Any], key: str) -> dict[str, Any]:
    if not isinstance(section := values.get(key) or {}, dict):
        raise InputError(f"`{key}` is {section!r}. It must hold indented lines of `key: value`.")
    return dict(section)


def _protocol(values: dict[str, Any]) -> Protocol | None:
    for key in values:
        if key not in settings.keys_of(Protocol):
            raise unknown_name("protocol key", str(key), settings.keys_of(Protocol))
    return Protocol(**values) if values else None
