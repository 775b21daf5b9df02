"""A node's HTTP API, with TrainPulse's routes. It is a process apart, so no request can slow an eviction."""
