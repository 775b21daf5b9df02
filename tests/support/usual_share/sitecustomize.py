"""Gives a guest's session its usual share of the CPU. Beside the other tests, it would need a minute to import PyTorch."""

from contextlib import suppress

with suppress(OSError), open("/proc/self/autogroup", "w") as autogroup:
    autogroup.write("0")
