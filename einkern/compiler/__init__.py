"""Tensor IR to loop IR."""
