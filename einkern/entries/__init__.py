"""A call of an op as plain data, which manifests and saved PyTorch graphs hold."""
