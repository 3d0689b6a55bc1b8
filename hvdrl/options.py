"""The job's options. Each is declared once, and is an argument, a variable and a flag."""

import ast
import dataclasses
import difflib
import math
import os
import re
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
    keeps_case: bool = False


def _choice(*words: str) -> Kind:
    return Kind(" or ".join(map(repr, words)), lambda text: words[words.index(text.replace("-", "_"))])


def _positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ValueError(text)
    return float(text)


def seconds(text: str) -> float:
    """Of a time such as "90", "90s", "10min" or "1.5 h"."""
    match = re.fullmatch(r"(.*?)\s*(?:(s)(?:ec|econd)?s?|(m)(?:ins?|inutes?)?|(h)(?:r|our)?s?)?", text)
    assert match is not None
    return _positive(match[1]) * (3600 if match[4] else 60 if match[3] else 1)


def _count(text: str) -> int:
    """Also from "1e3", "1,000" or "1000.0"."""
    number = _positive(re.sub(r",(?=\d{3}\b)", "", text))
    if not number.is_integer():
        raise ValueError(text)
    return int(number)


def _interval(text: str) -> int | str:
    if found := re.fullmatch(r"(.*?)\s*([kKM])", text):
        return _count(f"{found[1]}e{6 if found[2] == 'M' else 3}")
    if not text[-1:].isalpha():
        return _count(text)
    seconds(text.lower())
    return text.lower()


def _path(text: str) -> str:
    if not text or "://" in text:
        raise ValueError(text)
    return text


def _names(text: str) -> str:
    """From "a,b", "a b", "a; b" or the text of a Python list."""
    names = re.findall(r"[\w.]+", text.replace("-", "_"))
    if not names:
        raise ValueError(text)
    return ",".join(sorted(names))


def _text(text: str) -> str:
    if not text:
        raise ValueError(text)
    return text


def _tags(text: str) -> dict[str, str]:
    """From "a=1,b=2" or the text of a dictionary. A comma belongs to the value unless a name and `=` follow it."""
    if text.startswith("{"):
        return {str(name): str(value) for name, value in dict(ast.literal_eval(text)).items()}
    pairs = [part.split("=", 1) for part in re.split(r"[,;\n]\s*(?=[^=,;\n]+=)", text.strip(",;"))]
    return {_text(name.strip()): value.strip() for name, value in pairs}


def _goal(text: str) -> str:
    direction, colon, metric = (part.strip() for part in text.partition(":"))
    if colon and direction.lower() in ("min", "max"):
        return f"{direction.lower()}:{_text(metric)}"
    return f"max:{_text(text)}"


def _share(text: str) -> float:
    share = float(text[:-1]) / 100 if text.endswith("%") else float(text)
    if not 0 < share < 1:
        raise ValueError(text)
    return share


def _or_none(kind: Kind) -> Kind:
    return dataclasses.replace(kind, parse=lambda text: None if text.lower() == "none" else kind.parse(text))


TRUTH = dict.fromkeys(["true", "1", "yes", "on"], True) | dict.fromkeys(["false", "0", "no", "off"], False)
SWITCH = Kind("true or false", TRUTH.__getitem__)
_COUNT = Kind("a whole number above 0", _count)
_SECONDS = Kind("a number of seconds above 0, or a time such as '10min'", seconds)
_INTERVAL = Kind("a number of steps above 0, or a time such as '10min'", _interval, keeps_case=True)
_PATH = Kind("the path of a folder", _path, keeps_case=True)
_NAMES = Kind("the names of adapters, such as 'ray' or 'ray,lightning'", _names)
_TEXT = Kind("a name", _text, keeps_case=True)
TAGS = _or_none(Kind("a dictionary, or pairs such as 'team=rl,task=maze'", _tags, keeps_case=True))
_GOAL = Kind("a metric's name, with 'min:' before it if less is better", _goal, keeps_case=True)
_SHARE = Kind("a share between 0 and 1, such as 0.6 or '60%'", _share)
_SCALE = Kind(
    "'auto', 'none', 'linear', 'sqrt' or a number above 0",
    lambda text: text if text in ("auto", "none", "linear", "sqrt") else _positive(text),
)


def _option(default: Any, kind: Kind, help: str) -> Any:
    return dataclasses.field(default=default, metadata={"kind": kind, "help": help})


@dataclass(frozen=True)
class Options:
    """The options' values. `docs/options.md` describes each."""

    batch: str = _option(
        "per_rank", _choice("per_rank", "split"), "Give each rank the whole training, or divide it."
    )
    lr_scale: str | float = _option("auto", _SCALE, "Multiply learning rates when there are several ranks.")
    shard: bool = _option(True, SWITCH, "Give each rank its own part of a dataset that all ranks hold.")
    transport: str = _option(
        "auto", _choice("auto", "horovod", "nccl", "host"), "What carries the gradients."
    )
    compression: str = _option("none", _choice("none", "fp16"), "Send gradients as 16-bit floats.")
    check_every: int = _option(1000, _COUNT, "Optimizer steps between comparisons of the ranks' models.")
    warn_after: float = _option(30.0, _SECONDS, "Report a late rank, with its stack, after this long.")
    timeout: float | None = _option(None, _or_none(_SECONDS), "End the job when a rank is this late.")
    share_gpus: bool = _option(False, SWITCH, "Allow more ranks than GPUs on a host.")
    tracking: bool = _option(True, SWITCH, "Record the job as an MLflow run.")
    checkpoint_dir: str | None = _option(None, _or_none(_PATH), "Save here, and resume from here.")
    checkpoint_every: int | str | None = _option(None, _or_none(_INTERVAL), "Unless set, every ten minutes.")
    keep_last: int | None = _option(
        None, _or_none(_COUNT), "How many checkpoints to keep. Unless set, three."
    )
    checkpoint_buffers: bool = _option(True, SWITCH, "Save a library's replay buffers too.")
    trust_checkpoints: bool = _option(
        False, SWITCH, "Load pickles from checkpoints that others have written."
    )
    resume: str = _option("same_command", _choice("same_command", "any"), "Whose checkpoints to continue.")
    disable_adapters: str | None = _option(None, _or_none(_NAMES), "Leave these libraries unpatched.")
    debug: bool = _option(False, SWITCH, "Print each of hvdrl's decisions.")
    file_overlay: bool = _option(True, SWITCH, "Leave one set of files, however many ranks write them.")
    run_name: str | None = _option(None, _or_none(_TEXT), "The MLflow run's name.")
    experiment: str | None = _option(
        None, _or_none(_TEXT), "The MLflow experiment, which is made if need be."
    )
    tags: Mapping[str, str] | None = _option(None, TAGS, "Tags for the MLflow run.")
    keep_best: str | None = _option(
        None, _or_none(_GOAL), "Attach the best model, by this metric, to the run."
    )

    sooner: bool = _option(False, SWITCH, "Retune the training to take 1/N of its steps.")
    rollout_quorum: float | None = _option(
        None, _or_none(_SHARE), "End an on-policy rollout once this share of the ranks has finished it."
    )
    show_ranks: bool = _option(False, SWITCH, "Show what every rank prints, after its number.")
    output_dir: str | None = _option(
        None, _or_none(_PATH), "Also write what each rank prints to a file here."
    )

    def __post_init__(self) -> None:
        for name in ("sooner", "rollout_quorum"):
            if self.splits and getattr(self, name):
                raise ValueError(
                    f"{name} changes the training, and batch='split' keeps it that of one process. Leave one out."
                )

    @property
    def splits(self) -> bool:
        """Whether the ranks divide one process's training among them."""
        return self.batch == "split"

    @classmethod
    def from_environment(cls, environment: Mapping[str, str] = os.environ) -> "Options":
        values = {}
        for variable, text in environment.items():
            name = variable.removeprefix(PREFIX).lower()
            if not variable.startswith(PREFIX) or not text.strip():
                continue
            if name in FIELDS:
                values[name] = _parse(name, text, variable)
            elif name == "timesteps":
                raise ValueError(f"{variable} is no option any more. {PREFIX}BATCH=split divides a training.")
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
        named = {"auto": 1.0, "none": 1.0, "linear": float(ranks), "sqrt": math.sqrt(ranks)}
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
    if kind is TAGS and isinstance(value, Mapping):
        return {str(key): str(item) for key, item in value.items()}
    try:
        text = str(value).strip()
        return kind.parse(text if kind.keeps_case else text.lower())
    except (ValueError, KeyError, TypeError, SyntaxError):
        raise ValueError(f"{label}={value!r} is not valid. Use {kind.expected}.") from None


def _nearest(name: str, names: Iterable[str]) -> str | None:
    return next(iter(difflib.get_close_matches(name, list(names), n=1, cutoff=0.7)), None)
