"""Every message and stored record, and the subjects they travel on. No I/O and no clock.

A field may be added, with a default. Any other change needs a new `v`.
"""
