"""Rewrites of the tensor IR that every target shares. Each takes a `Program` and returns an equal one."""
