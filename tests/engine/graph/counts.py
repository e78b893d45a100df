"""The count of a reference as it is written."""

from harness.engine.graph.counting import count_version, version_of


def count_work(reference, inputs, has_tf32, backward=False):
    return count_version(version_of(reference, inputs, has_tf32, backward), backward)
