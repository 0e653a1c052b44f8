"""A CPU stand-in with the signature and the demands of grouped_gemm 0.3.0 and nv-grouped-gemm 1.1.4."""
