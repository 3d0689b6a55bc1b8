"""Installed packages' versions, read without importing them."""

from importlib import metadata

from packaging.requirements import Requirement


def installed(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def fits(requirement: Requirement, version: str | None = None) -> bool:
    """Whether that version, or else the installed one, meets it. Nightly builds count."""
    version = version or installed(requirement.name)
    return version is not None and requirement.specifier.contains(version, prereleases=True)
