"""The base class of adapters."""

from functools import cached_property
from types import ModuleType
from typing import TYPE_CHECKING, Any, ClassVar

from packaging.requirements import Requirement

from hvdrl.adapter.session import Session
from hvdrl.base import versions
from hvdrl.base.patches import Patches
from hvdrl.errors import SetupError

if TYPE_CHECKING:
    import torch


class Adapter:
    """Teaches hvdrl one library: what its agents hold, and which of its decisions must agree.

    Register a subclass in the entry-point group `hvdrl.adapters`, under the library's import name.
    Each job makes one instance, once that library has been imported.
    """

    requires: ClassVar[str] = ""
    """The tested versions, as a requirement such as `"myrl>=2.1,<3"`."""

    @cached_property  # Unlike a property, it lets a subclass have an attribute of this name.
    def session(self) -> Session:
        """The job, as an adapter sees it."""
        return Session.current()

    def install(self, patches: Patches) -> None:
        """Patch the library. The job undoes the patches when it ends."""

    def modules(self, agent: Any) -> "list[torch.nn.Module]":
        """Modules of one of the library's agents that a walk over its attributes would miss."""
        return []

    def optimizers(self, agent: Any) -> "list[torch.optim.Optimizer]":
        """Likewise, its optimizers."""
        return []

    def is_local(self, module: Any) -> bool:
        """Whether one of the library's modules holds a rank's own state, as an environment does."""
        return False

    def check_version(self, library: ModuleType) -> None:
        """Raise `SetupError` for a version outside `requires`. The job then warns, and tries the patches."""
        if not self.requires:
            return
        requirement = Requirement(self.requires)
        found = getattr(library, "__version__", None) or versions.installed(requirement.name)
        if not versions.fits(requirement, found):
            raise SetupError(
                f"hvdrl is tested with {self.requires}, and {requirement.name} {found} is installed. "
                f"Run: pip install '{self.requires}'"
            )
