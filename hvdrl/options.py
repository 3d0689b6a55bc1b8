"""The job's options. Each is declared once, and is an argument, a variable and a flag."""

import dataclasses
import difflib
import math
import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from hvdrl.errors import HvdrlWarning

PREFIX = "HVDRL_"


@dataclass(frozen=True)
class Kind:
    """The values that an option takes. `parse` gets lower-case text, and raises for a bad value."""

    expected: str
    parse: Callable[[str], Any]


def _choice(*words: str) -> Kind:
    return Kind(" or ".join(map(repr, words)), lambda text: words[words.index(text.replace("-", "_"))])


def _positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ValueError(text)
    return float(text)


_TRUTH = dict.fromkeys(["true", "1", "yes", "on"], True) | dict.fromkeys(["false", "0", "no", "off"], False)
SWITCH = Kind("true or false", _TRUTH.__getitem__)
_COUNT = Kind("a whole number above 0", lambda text: int(_positive(str(int(text)))))
_SECONDS = Kind("a number of seconds above 0", _positive)
_LIMIT = Kind(
    "a number of seconds above 0, or 'none'", lambda text: None if text == "none" else _positive(text)
)
_SCALE = Kind(
    "'none', 'linear', 'sqrt' or a number above 0",
    lambda text: text if text in ("none", "linear", "sqrt") else _positive(text),
)


def _option(default: Any, kind: Kind, help: str) -> Any:
    return dataclasses.field(default=default, metadata={"kind": kind, "help": help})


@dataclass(frozen=True)
class Options:
    batch: str = _option(
        "per_rank", _choice("per_rank", "split"), "Keep the configured batch on each rank, or divide it."
    )
    timesteps: str = _option(
        "per_rank",
        _choice("per_rank", "split"),
        "Take the configured environment steps on each rank, or divide them.",
    )
    lr_scale: str | float = _option("none", _SCALE, "Multiply learning rates when there are several ranks.")
    shard: bool = _option(True, SWITCH, "Give each rank its own part of a dataset that all ranks hold.")
    transport: str = _option("auto", _choice("auto", "horovod"), "'horovod' sends every gradient through it.")
    compression: str = _option("none", _choice("none", "fp16"), "Send gradients as 16-bit floats.")
    check_every: int = _option(1000, _COUNT, "Optimizer steps between comparisons of the ranks' models.")
    warn_after: float = _option(30.0, _SECONDS, "Report a late rank, with its stack, after this long.")
    timeout: float | None = _option(None, _LIMIT, "End the job when a rank is this late.")
    share_gpus: bool = _option(False, SWITCH, "Allow more ranks than GPUs on a host.")
    tracking: bool = _option(True, SWITCH, "Record the job as an MLflow run.")

    @classmethod
    def from_environment(cls, environment: Mapping[str, str] = os.environ) -> "Options":
        values = {}
        for variable, text in environment.items():
            name = variable.removeprefix(PREFIX).lower()
            if not variable.startswith(PREFIX) or not text.strip():
                continue
            if name in FIELDS:
                values[name] = _parse(name, text, variable)
            elif nearest := _nearest(name, FIELDS):
                raise ValueError(
                    f"{variable} is not an hvdrl option. Did you mean {PREFIX}{nearest.upper()}?"
                )
            else:
                warnings.warn(
                    f"{variable} is not an hvdrl option, and is ignored.", HvdrlWarning, stacklevel=2
                )
        return cls(**values)

    def lr_factor(self, ranks: int) -> float:
        named = {"none": 1.0, "linear": float(ranks), "sqrt": math.sqrt(ranks)}
        return named[self.lr_scale] if isinstance(self.lr_scale, str) else self.lr_scale


FIELDS = {field.name: field for field in dataclasses.fields(Options)}


def parse_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Check options given by name, and return their values in the types that `Options` holds."""
    for name in arguments:
        if name not in FIELDS:
            nearest = _nearest(name, FIELDS)
            hint = f" Did you mean {nearest!r}?" if nearest else ""
            raise TypeError(f"{name!r} is not an hvdrl option.{hint} The options are: {', '.join(FIELDS)}.")
    return {name: _parse(name, value, name) for name, value in arguments.items()}


def _parse(name: str, value: Any, label: str) -> Any:
    kind: Kind = FIELDS[name].metadata["kind"]
    try:
        return kind.parse(str(value).strip().lower())
    except (ValueError, KeyError):
        raise ValueError(f"{label}={value!r} is not valid. Use {kind.expected}.") from None


def _nearest(name: str, names: Iterable[str]) -> str | None:
    return next(iter(difflib.get_close_matches(name, list(names), n=1, cutoff=0.7)), None)
