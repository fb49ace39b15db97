"""Fused products as `torch.library` ops: C++ for the CPU, Triton for CUDA."""
