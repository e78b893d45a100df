"""Finds the top-level statements of a file that some of its names depend on."""

import ast
import symtable
from collections.abc import Iterable

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
# Switches that change what a reference computes, though no name depends on them.
_SETTINGS = ("torch.backends.", "torch.set_float32_matmul_precision", "torch.set_default_dtype")


def needed_statements(tree: ast.Module, names: Iterable[str]) -> list[ast.stmt]:
    """Returns the statements that the names depend on, in the file's order.

    `import a, b` counts as two statements.
    """
    body = [part for each in tree.body if not _is_main_guard(each) for part in _split(each)]
    bound = [bound_names(each) for each in body]
    chosen: set[int] = set()
    wanted = {*names, "*"}
    while more := [i for i, each in enumerate(bound) if i not in chosen and each & wanted]:
        chosen.update(more)
        wanted.update(*(_used_names(body[index]) for index in more))
    return [body[index] for index in sorted(chosen)]


def bound_names(node: ast.AST) -> set[str]:
    """Returns the names that a statement sets or changes. "*" stands for "possibly any"."""
    if isinstance(node, _DEFINITIONS):
        return {node.name}
    if isinstance(node, ast.Import | ast.ImportFrom):
        if getattr(node, "module", None) == "__future__":
            return {"*"}
        return {(alias.asname or alias.name).partition(".")[0] for alias in node.names}
    if isinstance(node, ast.Expr):
        return _changed_by(node.value.func) if isinstance(node.value, ast.Call) else set()
    if isinstance(getattr(node, "ctx", None), ast.Store):
        if isinstance(node, ast.Attribute | ast.Subscript):
            return _changed_by(node)
        if isinstance(node, ast.Name):
            return {node.id}
    if isinstance(node, ast.comprehension | ast.Lambda):
        return set()
    return set().union(*map(bound_names, ast.iter_child_nodes(node)))


def _changed_by(target: ast.expr) -> set[str]:
    """Returns the names that calling the target, or assigning to it, changes.

    `SHAPES.append(...)` and `TABLE[key] = ...` change a name, and `main()` changes none.
    """
    if ast.unparse(target).startswith(_SETTINGS):
        return {"*"}
    if not isinstance(target, ast.Attribute | ast.Subscript):
        return set()
    root = target.value
    # Calls into these are a script's actions, such as sys.exit() or torch.cuda.set_device().
    is_data = isinstance(root, ast.Name) and root.id not in ("sys", "os", "torch", "dist")
    return {root.id} if is_data and isinstance(root, ast.Name) else set()


def _used_names(statement: ast.stmt) -> set[str]:
    """Returns the globals that a statement reads.

    A function's own variables are left out, since they may share a name with the script's.
    """

    def within(table: symtable.SymbolTable) -> set[str]:
        own = {s.get_name() for s in table.get_symbols() if s.is_referenced() and s.is_global()}
        return own.union(*map(within, table.get_children()))

    if isinstance(statement, ast.Import | ast.ImportFrom):
        return set()
    return within(symtable.symtable(ast.unparse(statement), "<task>", "exec"))


def _is_main_guard(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and "__name__" in ast.unparse(statement.test)


def _split(statement: ast.stmt) -> list[ast.stmt]:
    if isinstance(statement, ast.Import):
        return [ast.copy_location(ast.Import([alias]), statement) for alias in statement.names]
    return [statement]
