"""What it takes to build a model again, as params."""

import inspect
from typing import Any

_PLAIN = (bool, int, float, str, type(None))
_OF_THE_LAUNCH = {"self", "policy", "env", "device", "verbose", "tensorboard_log", "args", "kwargs"}


def describe(model: Any, total_timesteps: int) -> dict[str, Any]:
    """The arguments of its constructors, as the model holds them."""
    return {
        "type": type(model).__name__,
        "policy": model.policy_class.__name__,
        "env": _environment(model.env),
        "n_envs": model.n_envs,
        "total_timesteps": total_timesteps,
        **_arguments(model),
    }


def shared(model: Any) -> dict[str, Any]:
    """Those in which the ranks must agree."""
    return {name: value for name, value in _arguments(model).items() if name != "seed"}


def of_the_job(model: Any) -> dict[str, Any]:
    """Those that a launch must share with the one that it resumes. It may train for longer."""
    return {name: value for name, value in describe(model, 0).items() if name != "total_timesteps"}


def _arguments(model: Any) -> dict[str, Any]:
    return {
        name: _shown(name, vars(model)[name])
        for kind in type(model).__mro__[:-1]
        for name in inspect.signature(kind).parameters
        if name not in _OF_THE_LAUNCH and name[0] != "_" and name in vars(model)
    }


def _shown(name: str, value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _shown("", item) for key, item in value.items()}
    if callable(value) and name.startswith(("learning_rate", "clip_range")):
        first, middle, last = (float(value(remaining)) for remaining in (1.0, 0.5, 0.0))
        return first if first == middle == last else f"from {first:g}, through {middle:g}, to {last:g}"
    if hasattr(value, "frequency"):
        return f"{value.frequency} {value.unit.value}"
    if isinstance(value, (*_PLAIN, list, tuple)) or type(value).__repr__ is not object.__repr__:
        return getattr(value, "__name__", value)
    return type(value).__name__


def _environment(envs: Any) -> str:
    """A vector environment of another library's may have no such attribute, or raise when asked."""
    inner = envs.unwrapped
    spec = inner.get_attr("spec", 0)[0] if type(inner).__name__ in ("DummyVecEnv", "SubprocVecEnv") else None
    own = inner.envs[0].unwrapped if type(inner).__name__ == "DummyVecEnv" else inner
    return str(spec.id if spec else type(own).__name__)
