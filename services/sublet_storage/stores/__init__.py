"""The places where blobs can be kept, behind one interface."""
