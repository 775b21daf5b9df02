"""A service's Prometheus endpoint."""

from prometheus_client import start_http_server

SECONDS_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


def serve(port: int) -> str:
    """Listen on loopback, on any free port if this one is taken. Returns the URL."""
    try:
        server, _ = start_http_server(port, "127.0.0.1")
    except OSError:
        server, _ = start_http_server(0, "127.0.0.1")
    return f"http://127.0.0.1:{server.server_port}/metrics"
