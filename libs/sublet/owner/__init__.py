"""The owner's side of a claim. It runs before every training job, so it imports very little."""
