"""The library's own exception and warning. Bad input raises a plain `ValueError`."""


class FitError(ValueError):
    """No usable model came out of these data."""


class FitWarning(UserWarning):
    """A model was returned, but there is a reason to doubt it."""
