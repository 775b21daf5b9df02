"""Every message and stored record, and the subjects they travel on. No I/O and no clock.

A field may be added, with a default. Any other change raises the `v` of that type, and of the stored records that
hold it. `stored` says what an older reader does then.
"""
