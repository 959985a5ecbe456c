"""Fakes: draw them, add them to a view of the cube, and count what the search gives back."""
