"""Released import paths of `driver`."""
