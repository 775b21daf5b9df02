"""Running nats-server, and checking its store."""
