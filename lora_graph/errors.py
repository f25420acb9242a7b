"""The errors that reach users. Each message gives the cause and the remedy."""


class LoraGraphError(Exception):
    """The command line prints the message alone and exits with `exit_status`."""

    exit_status = 1


class InputError(LoraGraphError, ValueError):
    """A model, adapter, bundle or option was refused, and no file was changed."""

    exit_status = 2


class PassError(InputError):
    """A pass crashed. The message names it, and `__cause__` is what it raised."""


class VerificationError(LoraGraphError):
    """A bundle does not compute what its model computes."""


class RankError(LoraGraphError):
    """A rank failed or died while running."""
