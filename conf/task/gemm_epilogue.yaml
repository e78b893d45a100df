name: gemm_epilogue
