name: gemm_fp8_block
