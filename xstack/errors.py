"""The exceptions that users are meant to see."""


class InputError(ValueError):
    """Bad input. The message names the file or setting, the cause and the way out."""


class RunError(OSError):
    """Good input that could not be finished. What is finished is kept, and the same command resumes it."""
