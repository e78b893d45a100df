"""Moves runs between machines in one zip file.

It holds `manifest.json`, which lists every other member with its SHA-256, and for each run the
folder that it has in a journal.
"""

import dataclasses
import hashlib
import json
import re
import zipfile
import zlib
from collections.abc import Iterable
from pathlib import Path

from harness.core.codec import to_json
from harness.core.run import Run
from harness.core.spec import FORMAT_VERSION, require_known_format
from harness.system.errors import BadInput
from harness.system.files import files_in, replacing
from harness.system.limits import MOST_ARCHIVE_BYTES
from harness.tracking.journal import Entry, dump_run, parse_run, storable
from harness.tracking.records import Records

_MANIFEST = "manifest.json"
_MEMBER = re.compile(r"([0-9a-f]{32})/(?:run\.json|artifacts/(.+))", re.DOTALL)
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, NotImplementedError)


def export_runs(path: Path, runs: Iterable[tuple[Records, Run]]) -> None:
    if path.exists() and not _is_export(path):
        raise BadInput(f"{path} exists and is not an export. Name another file.")
    hashes = {}
    try:
        with replacing(path) as draft, zipfile.ZipFile(draft, "w", zipfile.ZIP_DEFLATED) as archive:
            for records, run in runs:
                members = {
                    f"artifacts/{k}": storable(data) for k, data in records.files(run).items()
                }
                for name, data in {
                    "run.json": dump_run(_portable(run)).encode(),
                    **members,
                }.items():
                    archive.writestr(f"{run.journal_id}/{name}", data)
                    hashes[f"{run.journal_id}/{name}"] = hashlib.sha256(data).hexdigest()
            archive.writestr(
                _MANIFEST, to_json({"format_version": FORMAT_VERSION, "files": hashes})
            )
    except OSError as error:
        raise BadInput(f"cannot write {path}: {error.strerror}.") from error


def _is_export(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return path.is_file() and not path.stat().st_size
    with zipfile.ZipFile(path) as archive:
        return _MANIFEST in archive.namelist()


def _portable(run: Run) -> Run:
    """Returns the run under its journal id, with the ids that stores have given it in a tag."""
    tags = {key: value for key, value in run.tags.items() if key != "journal_id"}
    if former := [each for each in run.ids if each != run.journal_id]:
        tags["former_ids"] = ",".join(former)
    return dataclasses.replace(run, run_id=run.journal_id, tags=tags)


def read_archive(path: Path) -> list[Entry]:
    """Returns every run in an export, or in another home or its journal, oldest first.

    Nothing is returned unless all of it is sound.
    """
    try:
        if path.is_dir():
            entries = _entries(_journal_members(path))
        else:
            with zipfile.ZipFile(path) as archive:
                entries = _entries(_verified_members(archive))
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise BadInput(f"cannot read {path}: {error.strerror}.") from error
    except (
        *_DAMAGE,
        OSError,
        ValueError,
        KeyError,
        TypeError,
        AttributeError,
        OverflowError,
    ) as error:
        cause = error if isinstance(error, BadInput) else "it is damaged, or not an export."
        raise BadInput(f"nothing was imported from {path}: {cause}") from error
    return sorted(entries, key=lambda entry: (entry.run.started_ms, not entry.run.is_sweep))


def _journal_members(folder: Path) -> dict[str, bytes]:
    for journal in (folder, folder / "journal", folder / ".harness" / "journal"):
        if runs := [each.parent for each in journal.glob("[!.]*/run.json")]:
            if any(each.is_symlink() for run in runs for each in (run, *run.rglob("*"))):
                raise BadInput("it holds a link, which could lead to any of your files.")
            members = {f"{r.name}/{name}": data for r in runs for name, data in files_in(r).items()}
            return {name: data for name, data in members.items() if _MEMBER.fullmatch(name)}
    raise BadInput("it is a folder without a journal.")


def _verified_members(archive: zipfile.ZipFile) -> dict[str, bytes]:
    if sum(member.file_size for member in archive.infolist()) > MOST_ARCHIVE_BYTES:
        raise BadInput(f"it unpacks to more than {MOST_ARCHIVE_BYTES // 2**30} GiB.")
    for name in archive.namelist():
        if name.startswith("/") or ".." in re.split(r"[/\\]", name):
            raise BadInput(f"{name!r} would be written outside the store.")
    manifest = json.loads(archive.read(_MANIFEST))
    require_known_format(manifest["format_version"])
    members = {name: archive.read(name) for name in manifest["files"]}
    for name, data in members.items():
        if hashlib.sha256(data).hexdigest() != manifest["files"][name]:
            raise BadInput(f"{name!r} is damaged.")
    return members


def _entries(members: dict[str, bytes]) -> list[Entry]:
    files: dict[str, dict[str, bytes]] = {}
    for name, data in members.items():
        match = _MEMBER.fullmatch(name)
        parts = name.split("/")
        inside_a_file = any("/".join(parts[:end]) in members for end in range(len(parts)))
        if (
            not match
            or inside_a_file
            or not all(0 < len(p.encode()) < 256 and p != "." for p in parts)
        ):
            raise BadInput(f"{name!r} is not part of a run.")
        files.setdefault(match[1], {}).update({match[2]: data} if match[2] else {})
    entries = [Entry(parse_run(members[f"{id_}/run.json"]), each) for id_, each in files.items()]
    for journal_id, entry in zip(files, entries, strict=True):
        if entry.run.run_id != journal_id:
            raise BadInput(f"the record of run {journal_id} is damaged.")
    return entries
