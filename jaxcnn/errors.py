"""The errors that the command line shows as a message instead of a traceback."""


class JaxcnnError(Exception):
    """An error that the user can correct. The message states the cause and the fix."""


class InputError(JaxcnnError, ValueError):
    """A file, an array or a parameter value is invalid."""
