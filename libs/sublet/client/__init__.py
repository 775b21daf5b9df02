"""Python clients: `AsyncClient` does the work, and `Client` is the same with blocking calls."""
