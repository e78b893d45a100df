"""Code that is copied as text into the files that `extract` and `apply` write.

The copy leaves out a module's docstring and its imports from `harness.engine`. In an extracted
file it shares its globals with the task's own code. So its names there begin with an underscore,
and it imports within its functions whatever a task might use as a name, such as `time`.
"""
