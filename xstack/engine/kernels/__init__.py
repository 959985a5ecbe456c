"""The innermost loops of the screen."""
