# The best incumbent of the same run.
incumbent: true
