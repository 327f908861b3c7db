"""The op layer: from a call to its signature, to a trace, to compiled code, to a launch.

Each level is cached in the one above it. An `Op` has a `Form` for each structure of inputs and set of constants. A
form has a `Variant` for each signature, which holds the trace. A variant has an executable for each layout of its
results. A `Route` is a variant at exact strides, and owns the native launchers. The `Kind` of a call's arrays
chooses how it gets from the form to a route.
"""
