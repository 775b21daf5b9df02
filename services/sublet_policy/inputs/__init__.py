"""Policy files, recorded usage and Prometheus queries."""
