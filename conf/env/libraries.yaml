# The kernel libraries, at the versions that their adapters were tested with.
packages:
  - cut-cross-entropy==25.1.1
  - fla-core==0.6.0
  - flash-attn-4==4.0.0b36
  - flashinfer-python==0.6.18.post1
  - liger-kernel==0.8.5
  - quack-kernels==0.6.5
  # QuACK and FlashAttention are written in it, and set it no upper bound.
  - nvidia-cutlass-dsl==4.8.1
