"""The back end of `torch.compile`: from Dynamo's graphs to kernels."""
