"""The plan of a search, and the screen that runs a bank over a tile."""
