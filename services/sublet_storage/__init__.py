"""The storage service, which carries jobs' files to a store and back, and removes those that no job names."""
