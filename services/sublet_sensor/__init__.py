"""Reads the driver, keeps each GPU's idle clock, and tells the executor and the fleet."""
