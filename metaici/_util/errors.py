"""The library's own exception and warning. Bad input raises a plain `ValueError`."""

ADVICE = (
    "Give each episode the controller that it ran under, with its true gains and sign, and record more data or a "
    "stronger excitation."
)


class FitError(ValueError):
    """Raised when no usable model can be estimated from the data. The message says what to change."""


class FitWarning(UserWarning):
    """Issued when a model is returned but there is a reason to doubt it. The same text is in `model.notes`."""


class NotApplicable(ValueError):
    """Raised by a method that is not made for the given plant. In the benchmark, that family then scores NaN."""
