"""From the time stamps of logged signals to rows at one sample time."""
