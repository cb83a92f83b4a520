"""The torch device on which work is asked to run."""


def require_device(device: object) -> str:
    """Check that torch can hold a float64 tensor on the device, and return the device's name."""
    if str(device) != "cpu":
        import torch

        try:
            torch.zeros(1, dtype=torch.float64, device=str(device))
        except (AssertionError, RuntimeError, TypeError) as error:
            raise ValueError(f'device={device!r} cannot be used here ({error}). Pass device="cpu".') from error
    return str(device)
