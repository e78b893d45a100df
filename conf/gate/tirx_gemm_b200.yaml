# @package _global_
# The TIRx GEMM course's reference times, with its recipe. Choose a step with gate.step.
defaults:
  - override /task: gemm
  - override /timer: loop
gate: {table: tirx_gemm_b200}
task: {dtype: fp16}
check: {rtol: 0.001, atol: 0.01}
candidate: {zeroed: true}
