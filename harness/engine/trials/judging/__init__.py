"""Judges a candidate from outside.

The **judge** holds the task. It makes new values for every call, and checks every answer. The
**candidate's process** is a fork of it, and the only one that runs the candidate's code.
"""


class Wrong(Exception):
    """The candidate gave a wrong answer, or broke a rule."""


class Unchecked(Exception):
    """Nothing can show whether the candidate is right."""


class Broken(Exception):
    """The candidate did not load, raised an error, or ended its process."""
