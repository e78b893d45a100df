# The harness's own Triton kernel for the task.
name: challenger
