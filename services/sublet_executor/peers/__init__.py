"""Those whom the executor talks to: the scheduler, the sensor, owners and the node's API."""
