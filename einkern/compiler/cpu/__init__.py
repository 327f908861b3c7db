"""The CPU schedule: register tiles, packing, cache blocks and memory, then the loop IR."""
