"""Installed packages' versions, read without importing them."""

import functools
from importlib import metadata

from packaging.requirements import Requirement

from hvdrl.base.messages import warn

TESTED_TORCH = Requirement("torch>=2.6,<2.17")


def installed(package: str) -> str | None:
    """The package's version, or None if it is not installed."""
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def fits(requirement: Requirement, version: str | None = None) -> bool:
    """Whether that version, or else the installed one, meets it. Nightly builds count."""
    version = version or installed(requirement.name)
    return version is not None and requirement.specifier.contains(version, prereleases=True)


@functools.cache
def warn_of_untested_torch() -> None:
    """Once for each process. Whatever hvdrl patches in torch is looked up anyway, and raises if it is missing."""
    if (version := installed("torch")) and not fits(TESTED_TORCH, version):
        warn(f"hvdrl is tested with torch{TESTED_TORCH.specifier}, and goes on with torch {version}.")
