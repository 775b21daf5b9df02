"""What a guest's first process does for its user's cache, a set-up and an image, once it is in its sandbox."""
