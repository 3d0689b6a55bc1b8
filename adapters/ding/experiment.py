"""One experiment folder, which rank 0 chooses and alone writes to."""

import tempfile
from collections.abc import Callable
from inspect import signature
from typing import Any

import ding.config.config
from ding.utils import DDPContext, LoggerFactory

import hvdrl
from hvdrl.adapter import Patches, Session


def install(patches: Patches) -> None:
    """Agree on the folder's name, and keep the other ranks' logs out of it."""
    session = Session.current()
    patches.wrap_everywhere(ding.config.config, "compile_config", _compile_config)
    if hvdrl.size() > 1:  # A script that is written for DDP needs no edit.
        patches.wrap(DDPContext, "__enter__", lambda original, context: None)
        patches.wrap(DDPContext, "__exit__", lambda original, context, *error: None)
    if session.rank:
        scratch = tempfile.TemporaryDirectory(prefix="hvdrl-ding-", ignore_cleanup_errors=True)
        patches.on_undo(scratch.cleanup)
        patches.wrap(
            LoggerFactory,
            "create_logger",
            lambda create, cls, path, *a, **k: create(cls, scratch.name, *a, **k),
        )


def _compile_config(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    session, group = Session.current(), Session.current().group
    call = signature(original).bind(*args, **kwargs)
    if group.rank:
        call.arguments["save_cfg"] = False
    cfg = original(*call.args, **call.kwargs)
    cfg.exp_name = group.broadcast("choose the experiment's folder", cfg.exp_name, everyone=True)
    if session.distributed:
        cfg.policy.multi_gpu = False
    session.record.note("models", f"{cfg.exp_name}/ckpt")
    session.record.log_params(
        {"ding": {"exp_name": cfg.exp_name, "seed": cfg.seed, "env": cfg.env, "policy": cfg.policy}}
    )
    return cfg
