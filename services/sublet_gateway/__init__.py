"""The fleet's HTTP API, with the routes of TrainPulse's coordinator. It keeps no state."""
