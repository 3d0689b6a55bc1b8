"""Fits d3rlpy's scalers on the data of all ranks, even when each rank holds only its own."""

from collections.abc import Callable
from typing import Any

import numpy as np
from d3rlpy import preprocessing
from d3rlpy.algos import TransformerAlgoBase, utility
from d3rlpy.dataset import Episode

from hvdrl import SyncError, UnsupportedError
from hvdrl.adapter import Group, Moments, fingerprint, merge_moments
from hvdrl.adapters.d3rlpy.learnable import Algo

_ROLES = ("observation_scaler", "action_scaler", "reward_scaler")
_STANDARD = (preprocessing.StandardObservationScaler, preprocessing.StandardRewardScaler)
_BOUNDS = {
    preprocessing.MinMaxObservationScaler: ("minimum", "maximum"),
    preprocessing.MinMaxActionScaler: ("minimum", "maximum"),
    preprocessing.MinMaxRewardScaler: ("minimum", "maximum"),
    preprocessing.ReturnBasedRewardScaler: ("return_min", "return_max"),
}


def fit(algo: Algo, dataset: Any) -> None:
    """As d3rlpy would, on a dataset that all ranks hold."""
    if isinstance(algo, TransformerAlgoBase):
        utility.build_scalers_with_trajectory_slicer(algo, dataset)
    else:
        utility.build_scalers_with_transition_picker(algo, dataset)


def pool(group: Group, algo: Algo, episodes: list[Any], dataset: Any) -> None:
    """Fit each scaler on this rank's episodes, and then merge the ranks' statistics."""

    def fit_own(scaler: Any, own: list[Any]) -> int:
        if isinstance(algo, TransformerAlgoBase):
            scaler.fit_with_trajectory_slicer(own, dataset.trajectory_slicer)
            return sum(episode.size() for episode in own)
        scaler.fit_with_transition_picker(own, dataset.transition_picker)
        return sum(episode.transition_count for episode in own)

    for role in _ROLES:
        if scaler := getattr(algo, role):
            _pool(group, scaler, episodes, fit_own)


def require_same(group: Group, algo: Algo) -> None:
    """One model needs one meaning for its inputs."""
    ranks = group.gather("compare scalers", [fingerprint(getattr(algo, role)) for role in _ROLES])
    for role, prints in zip(_ROLES, zip(*ranks.values(), strict=True), strict=True):
        if len(set(prints)) > 1:
            raise SyncError(
                f"The {role} differs between ranks: it was fitted on each rank's own data before `fit`. "
                "Pass it unfitted, so that `fit` pools the ranks' statistics, or give it fixed values."
            )


def _pool(group: Group, scaler: Any, episodes: list[Any], fit_own: Callable[[Any, list[Any]], int]) -> None:
    if scaler.built:
        return
    if type(scaler) is preprocessing.TupleObservationScaler:
        for index, inner in enumerate(scaler.observation_scalers):
            parts = [Episode(e.observations[index], e.actions, e.rewards, e.terminated) for e in episodes]
            _pool(group, inner, parts, fit_own)
        return
    fields = ("mean", "std") if type(scaler) in _STANDARD else _BOUNDS.get(type(scaler))
    if fields is None:
        raise UnsupportedError(
            f"The ranks hold different datasets, and hvdrl cannot pool the statistics of a "
            f"{type(scaler).__name__}. Give it fixed values, or load the whole dataset on every rank."
        )
    count = fit_own(scaler, episodes)
    own = [getattr(scaler, name) for name in fields]
    ranks = group.gather("pool scalers", (count, *own)).values()
    if type(scaler) in _STANDARD:
        merged = merge_moments(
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
