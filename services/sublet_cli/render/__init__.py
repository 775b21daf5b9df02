"""Commands' results as text for a person."""
