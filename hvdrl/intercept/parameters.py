"""The `.data` of a `Parameter`, through which a script can write to it without a trace."""

import sys
from typing import Any

import torch

from hvdrl.base.frames import package_of
from hvdrl.base.patches import Patches
from hvdrl.sync.writes import Writes


def install(patches: Patches, writes: Writes) -> None:
    """Tell `writes` of each alias of a trained parameter."""
    plain: Any = torch._C.TensorBase.data
    read, stamps = plain.__get__, writes.stamps

    def get(param: torch.Tensor) -> Any:
        alias = read(param)
        if torch.compiler.is_compiling() or id(param) not in stamps or alias.is_inference():
            return alias
        if package_of(sys._getframe(1)) != "hvdrl":
            writes.note_alias(param, alias)
        return alias

    patches.replace(torch.nn.Parameter, "data", property(get, plain.__set__, None, plain.__doc__))
