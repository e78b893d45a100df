# For `harness rank`. task.path is the JSON that torch.profiler wrote, gzipped or not.
name: profiler trace
