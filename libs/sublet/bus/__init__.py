"""The only code that imports nats. Its failures leave here as `Unreachable` or `Refused`."""
