"""Loop IR to source code. Every decision has been made by the compiler; this only spells it."""
