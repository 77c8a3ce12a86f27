"""NVIDIA and AMD GPUs: Triton kernels, the vendor's BLAS for large products, and graphs."""
