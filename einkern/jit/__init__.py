"""From a call to running code: adapt the arguments, look up, launch.

    Op        the decorated function               op.py
    FlatOp    at one structure and constants       flat_op.py    takes arrays through an `Adapter`, in arguments.py
    Variant   at one signature: the trace          variant.py    gets code from a `Source`, in sources.py
    Launcher  at exact strides, on one `Device`    launcher.py

Each is remembered by the one above it, so a repeated call is one look-up and then native code.
"""
