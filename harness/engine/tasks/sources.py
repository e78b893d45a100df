"""Reads a task's code into Sources, and imports it from them."""

import ast
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from harness.core.spec import Sources
from harness.engine.tasks.catalogue import CATALOGUE
from harness.system.errors import BadInput, explain
from harness.system.files import read_text, write_atomically


def user_sources(path: Path) -> Sources:
    """Reads the file, and whatever it imports from its own folder, directly or not."""
    return Sources(path.name, _with_imports([path], path.parent), str(path.parent))


def module_sources(module: str, root: Path) -> Sources | None:
    """Reads package.module and what it imports from `root`. Returns None if it is not there."""
    files, own = list(_files_of(module, root)), root.joinpath(*module.split("."))
    if not files or own not in (files[-1].with_suffix(""), files[-1].parent):
        return None
    return Sources(files[-1].relative_to(root).as_posix(), _with_imports(files, root), str(root))


def _with_imports(files: list[Path], root: Path) -> dict[str, str]:
    texts: dict[str, str] = {}
    pending = list(files)
    while pending:
        file = pending.pop()
        name = file.relative_to(root).as_posix()
        if name not in texts:
            texts[name] = read_text(file)
            pending += _imported_files(texts[name], file, root)
    return texts


def _imported_files(text: str, file: Path, root: Path) -> Iterator[Path]:
    try:
        nodes = list(ast.walk(ast.parse(text)))
    except (SyntaxError, ValueError):
        return  # importing the file reports this, if it is ever imported
    for node in nodes:
        if isinstance(node, ast.Import):
            base, modules = root, [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.level <= len(file.relative_to(root).parts):
            base = file.parents[node.level - 1] if node.level else root
            modules = [f"{node.module or ''}.{alias.name}" for alias in node.names]
        else:
            continue
        for module in modules:
            yield from _files_of(module, base)


def _files_of(module: str, folder: Path) -> Iterator[Path]:
    """Yields the files that importing the module runs, outermost first."""
    for part in filter(None, module.split(".")):
        folder = folder / part
        files = (folder.with_name(f"{part}.py"), folder / "__init__.py")
        yield from (each for each in files if each.is_file())


def shown_path(sources: Sources) -> str:
    return str(Path(sources.folder or "", sources.entry))


def parse_entry(sources: Sources) -> ast.Module:
    try:
        return ast.parse(sources.texts[sources.entry])
    except (SyntaxError, ValueError) as error:
        line = f", line {error.lineno}" if getattr(error, "lineno", None) else ""  # type: ignore[union-attr]
        said = f"{type(error).__name__}: {error.args[0]}"
        raise BadInput(f"{shown_path(sources)}{line}: {said}") from error


def import_entry(
    sources: Sources,
    cache: Path,
    statements: list[ast.stmt] | None = None,
    *also_from: str,
    name: str = "harness_task",
    given: dict[str, Any] | None = None,
) -> ModuleType:
    """Runs the file, or these statements of it. It may import from `also_from` too."""
    folder = folder_with(sources, cache)
    path = folder / sources.entry
    if sources.folder:
        sys.path[:] = dict.fromkeys([str(folder), *sys.path, *also_from])
    module = ModuleType(name)
    vars(module).update(given or {})
    # As a package, so that it may import its neighbours relatively too.
    module.__file__, module.__path__, module.__package__ = str(path), [str(path.parent)], name
    sys.modules[module.__name__] = module
    tree = parse_entry(sources) if statements is None else ast.Module(statements, [])
    try:
        exec(compile(tree, path, "exec"), module.__dict__)
    except (Exception, SystemExit) as error:
        raise BadInput(f"{locate(error, path)}: {explain(error)}") from error
    return module


def locate(error: BaseException, path: Path) -> str:
    """Returns the file, and the line in it at which the error arose."""
    if isinstance(error, SyntaxError) and error.filename:
        return f"{error.filename}, line {error.lineno}"
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if frame.filename == str(path)]
    return f"{path}, line {lines[-1]}" if lines else str(path)


def folder_with(sources: Sources, cache: Path) -> Path:
    """Returns the task's own folder while it still holds these texts, else a copy of them.

    The code must be in real files, because Triton and torch.compile read its source.
    """
    original = Path(sources.folder) if sources.folder else CATALOGUE
    if _holds(original, sources):
        return original
    copy = cache / "sources" / sources.sha256[:32]
    for name, text in sources.texts.items():
        path = copy / name
        if not path.resolve().is_relative_to(copy.resolve()):
            raise BadInput(f"the stored source {name!r} lies outside its task's folder.")
        # A file that is written again would be built again.
        if not _holds(copy, Sources(name, {name: text})):
            write_atomically(path, text)
    return copy


def _holds(folder: Path, sources: Sources) -> bool:
    try:
        return all(read_text(folder / name) == text for name, text in sources.texts.items())
    except BadInput:
        return False
