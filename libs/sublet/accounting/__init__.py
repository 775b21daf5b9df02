"""Adding up what GPUs did: timelines, owners' activity and the savings report."""
