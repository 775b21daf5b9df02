"""The ways to run a guest, one a file. The keeper imports these too, so they import only light stdlib."""
