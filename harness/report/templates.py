"""The templates, all of which escape what they are given."""

import functools
from pathlib import Path
from typing import Any

import jinja2

from harness.system.text import harmless


def render(template: str, **values: Any) -> str:
    return _environment().get_template(f"{template}.jinja").render(values)


@functools.cache
def _environment() -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
        # XML has no way to hold a control character.
        finalize=lambda value: harmless(value) if type(value) is str else value,
    )


def render_code(template: str, **values: Any) -> str:
    """Renders a template of Python, in which nothing is escaped.

    A value must go through the filter `literal`.
    """
    environment = _environment().overlay(
        autoescape=False, finalize=None, keep_trailing_newline=True
    )
    environment.filters["literal"] = repr
    return environment.get_template(f"{template}.jinja").render(values)
