"""NVIDIA GPUs: Triton kernels, cuBLAS for large products, and CUDA graphs."""
