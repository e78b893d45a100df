"""Package versions as people ask for them: 2.10 means any 2.10.x, and a build tag is optional."""


def public(version: str) -> str:
    """Without the build tag, such as +cu128."""
    return version.partition("+")[0]


def requirement(package: str, wanted: str) -> str:
    return f"{package}=={wanted}{'.*' if _is_series(wanted) else ''}"


def satisfies(version: str | None, wanted: str) -> bool:
    if version is None:
        return False
    if _is_series(wanted):
        return f"{public(version)}.".startswith(f"{wanted}.")
    return wanted in (version, public(version))


def _is_series(wanted: str) -> bool:
    return wanted.count(".") == 1 and wanted.replace(".", "").isdigit()
