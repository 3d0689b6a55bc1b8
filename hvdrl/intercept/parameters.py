"""The `.data` of a `Parameter`, through which a script can write to it without a trace."""

from typing import Any

import torch

from hvdrl.base.patches import Patches
from hvdrl.sync.writes import Writes


def install(patches: Patches, writes: Writes) -> None:
    """Tell `writes` of each alias of a trained parameter."""
    plain: Any = torch._C.TensorBase.data
    read, stamps, note, is_compiling = (
        plain.__get__,
        writes.stamps,
        writes.note_alias,
        torch.compiler.is_compiling,
    )

    def get(param: torch.Tensor) -> Any:
        alias = read(param)
        if not is_compiling() and id(param) in stamps:
            note(param, alias)
        return alias

    patches.replace(torch.nn.Parameter, "data", property(get, plain.__set__, None, plain.__doc__))
