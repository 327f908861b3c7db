"""Other libraries: PyTorch, Numba, DLPack producers and notebooks. Each module is imported when it is first needed."""
