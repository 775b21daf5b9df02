"""Running services: the broker, and a supervisor that keeps processes alive."""
