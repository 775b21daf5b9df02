"""The fleet's web page, and its HTTP API with the routes of TrainPulse's coordinator. It keeps no state."""
