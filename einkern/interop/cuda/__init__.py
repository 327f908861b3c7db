"""Arrays on NVIDIA GPUs, whichever library they come from."""
