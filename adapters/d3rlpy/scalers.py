"""Fits d3rlpy's scalers on the data of all ranks, when each rank holds only its own."""

from typing import Any

import numpy as np
from d3rlpy import preprocessing
from d3rlpy.dataset import Episode

from hvdrl.adapters.d3rlpy.learnable import Algo
from hvdrl.comm.group import Group
from hvdrl.errors import SyncError, UnsupportedError
from hvdrl.fingerprint import fingerprint
from hvdrl.sync.normalisers import Moments, merge

_ROLES = ("observation_scaler", "action_scaler", "reward_scaler")
_STANDARD = (preprocessing.StandardObservationScaler, preprocessing.StandardRewardScaler)
_BOUNDS = {
    preprocessing.MinMaxObservationScaler: ("minimum", "maximum"),
    preprocessing.MinMaxActionScaler: ("minimum", "maximum"),
    preprocessing.MinMaxRewardScaler: ("minimum", "maximum"),
    preprocessing.ReturnBasedRewardScaler: ("return_min", "return_max"),
}


def pool(group: Group, algo: Algo, episodes: list[Any], picker: Any) -> None:
    for role in _ROLES:
        if scaler := getattr(algo, role):
            _pool(group, scaler, episodes, picker)


def require_same(group: Group, algo: Algo) -> None:
    """One model needs one meaning for its inputs."""
    ranks = group.gather("compare scalers", [fingerprint(getattr(algo, role)) for role in _ROLES])
    for role, prints in zip(_ROLES, zip(*ranks.values(), strict=True), strict=True):
        if len(set(prints)) > 1:
            raise SyncError(
                f"The {role} differs between ranks: it was fitted on each rank's own data before `fit`. "
                "Pass it unfitted, so that `fit` pools the ranks' statistics, or give it fixed values."
            )


def _pool(group: Group, scaler: Any, episodes: list[Any], picker: Any) -> None:
    if scaler.built:
        return
    if type(scaler) is preprocessing.TupleObservationScaler:
        for index, inner in enumerate(scaler.observation_scalers):
            parts = [Episode(e.observations[index], e.actions, e.rewards, e.terminated) for e in episodes]
            _pool(group, inner, parts, picker)
        return
    fields = ("mean", "std") if type(scaler) in _STANDARD else _BOUNDS.get(type(scaler))
    if fields is None:
        raise UnsupportedError(
            f"The ranks hold different datasets, and hvdrl cannot pool the statistics of a "
            f"{type(scaler).__name__}. Give it fixed values, or load the whole dataset on every rank."
        )
    scaler.fit_with_transition_picker(episodes, picker)
    own = [getattr(scaler, name) for name in fields]
    ranks = group.gather(
        "pool scalers", (sum(episode.transition_count for episode in episodes), *own)
    ).values()
    if type(scaler) in _STANDARD:
        merged = merge(
            None, (Moments(np.asarray(n), np.asarray(mean), np.square(std)) for n, mean, std in ranks)
        )
        pooled = [merged.mean, np.sqrt(merged.var)]
    else:
        pooled = [
            np.min([low for _, low, _ in ranks], axis=0),
            np.max([high for _, _, high in ranks], axis=0),
        ]
    for name, before, value in zip(fields, own, pooled, strict=True):
        setattr(scaler, name, float(value) if isinstance(before, float) else value)
