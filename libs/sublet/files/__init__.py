"""Jobs' files: manifests and blobs, carrying them to and from the storage service, and writing them out."""
