"""Package versions as people ask for them: 2.10 means any 2.10.x, and a build tag is optional.

The drop-in scripts pin no version and may lack `packaging`, so it is imported where it is used.
"""

import re

from harness.system.errors import BadInput


def public(version: str) -> str:
    """Returns the version without its build tag, such as +cu128."""
    from packaging.version import InvalidVersion, Version

    try:
        return Version(version).public
    except InvalidVersion as error:
        raise BadInput(f"{version!r} is not a version that can be installed.") from error


def requirement(package: str, wanted: str) -> str:
    is_series = re.fullmatch(r"\d+\.\d+", wanted)
    return f"{package}=={wanted}.*" if is_series else f"{package}=={wanted}"


def satisfies(version: str | None, wanted: str) -> bool:
    from packaging.specifiers import InvalidSpecifier, SpecifierSet

    try:
        specifier = SpecifierSet(requirement("", wanted))
    except InvalidSpecifier as error:
        raise BadInput(f"{wanted!r} is not a version such as 2.13.0.") from error
    return version is not None and specifier.contains(version, prereleases=True)


def name_in(wanted: str) -> str:
    """Returns the name of a requirement's package, in its usual spelling.

    It is empty for a file, a URL or a requirement that does not apply.
    """
    from packaging.requirements import InvalidRequirement, Requirement
    from packaging.utils import canonicalize_name

    try:
        parsed = Requirement(wanted)
    except InvalidRequirement:
        return ""
    applies = not parsed.marker or parsed.marker.evaluate({"extra": ""})
    return canonicalize_name(parsed.name) if applies and not parsed.url else ""


def is_met(wanted: str, version: str) -> bool:
    from packaging.requirements import Requirement

    return Requirement(wanted).specifier.contains(version, prereleases=True)


def floats(wanted: str) -> bool:
    """Says whether a later release could fit the requirement too."""
    return bool(name_in(wanted)) and not re.search(r"==\s*[\w.+!]+\s*(;|$)", wanted)
