"""Runs compiled programs on NVIDIA GPUs. Nothing here imports a CUDA package before an array on a GPU needs it."""
