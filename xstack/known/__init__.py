"""Objects whose orbits are known: stacks along them, and their names for candidates."""
