"""The relay, a process that carries one lease's messages to and from a `sublet.Executor`. So a worker needs no network."""
