"""`batch="split"`: the algorithms that normalise by their batch get the figures of the whole one."""

from functools import partial
from types import ModuleType
from typing import Any

import torch
from d3rlpy.algos.qlearning.torch import awac_impl

from hvdrl.adapter import Patches, Session

_BY_THEIR_MEAN_VALUE = {
    "qlearning.torch.td3_plus_bc_impl": "TD3PlusBCImpl",
    "qlearning.torch.rebrac_impl": "ReBRACImpl",
    "qlearning.torch.prdc_impl": "PRDCImpl",
    "transformer.torch.tacr_impl": "TACRImpl",
}


def install(patches: Patches) -> None:
    """Older releases of d3rlpy lack some of these algorithms."""
    for name, kind in _BY_THEIR_MEAN_VALUE.items():
        patches.when_imported(f"d3rlpy.algos.{name}", partial(_wrap, patches, kind))
    patches.replace(awac_impl, "F", _Functions())


def _wrap(patches: Patches, kind: str, module: ModuleType) -> None:
    patches.wrap(vars(module)[kind], "compute_actor_loss", Session.current().work.joined)


class _Functions:
    """AWAC multiplies a softmax by the length of its batch, and its loss is a sum, which a part has to stand for."""

    def __getattr__(self, name: str) -> Any:
        return getattr(torch.nn.functional, name)

    def softmax(self, x: torch.Tensor, dim: int) -> torch.Tensor:
        if not (Session.is_open() and Session.current().work.splits):
            return torch.softmax(x, dim)
        ranks = Session.current().group.gather("weigh the advantages", (x.max().item(), len(x))).values()
        weights = (x - max(most for most, _ in ranks)).exp()
        return (
            weights
            / Session.current().work.joined(lambda: weights.mean())
            * sum(count for _, count in ranks)
            / len(x) ** 2
        )
