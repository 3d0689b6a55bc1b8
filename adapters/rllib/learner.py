"""The `Learner`: its gradients are averaged before RLlib clips them, and its schedules follow agreed numbers."""

from collections.abc import Callable
from typing import Any

from ray.rllib.algorithms.ppo.torch.ppo_torch_learner import PPOTorchLearner
from ray.rllib.core.learner.torch.torch_learner import TorchLearner

from hvdrl.adapter import Patches, Session


def install(patches: Patches) -> None:
    """Patch the learner, on several ranks."""
    patched: set[type] = set()

    def build(original: Callable[..., None], learner: Any) -> None:
        if type(learner) not in patched:  # Algorithms override this method, and so may the script.
            patched.add(type(learner))
            patches.wrap(type(learner), "compute_gradients", _averaged)
        original(learner)

    patches.wrap(TorchLearner, "build", build)
    patches.wrap(TorchLearner, "_sync_update_plan", _agree_on_plan)
    patches.wrap(TorchLearner, "update", _update)
    patches.wrap(PPOTorchLearner, "_update_module_kl_coeff", _on_mean_kl)


def _averaged(original: Callable[..., Any], learner: Any, /, *args: Any, **kwargs: Any) -> Any:
    gradients, session = original(learner, *args, **kwargs), Session.current()
    if not session.distributed:
        return gradients
    for key, gradient in gradients.items():
        learner._params[key].grad = gradient
    for optimizer in learner._optimizer_parameters:
        session.model.average_gradients(optimizer)
    return {key: learner._params[key].grad for key in gradients}


def _agree_on_plan(original: Callable[..., Any], learner: Any, plan: Any) -> Any:
    """As RLlib's own learners do: the most minibatches that any wants, and a flag holds if it does on any."""
    plans = Session.current().group.gather("plan an update", plan).values()
    return type(plan)(
        *(
            tuple(map(max, zip(*values, strict=True))) if isinstance(values[0], tuple) else max(values)
            for values in zip(*plans, strict=True)
        )
    )


def _update(original: Callable[..., Any], learner: Any, /, *a: Any, timesteps: Any = None, **k: Any) -> Any:
    """Target networks and learning rates go by these counts."""
    return original(
        learner, *a, timesteps=Session.current().group.broadcast("count the steps", timesteps, True), **k
    )


def _on_mean_kl(original: Callable[..., None], learner: Any, *, kl_loss: float, **kwargs: Any) -> None:
    losses = Session.current().group.gather("average the KL divergence", float(kl_loss)).values()
    original(learner, kl_loss=sum(losses) / len(losses), **kwargs)
