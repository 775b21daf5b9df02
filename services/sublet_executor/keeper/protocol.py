"""What the executor and a keeper say to each other."""

FORK, TERMINATE, KILL, ALIVE = b"F", b"T", b"K", b"."
# What is left of the guest is killed and holds no GPU, so claims need not wait for it.
HARMLESS = b"H"
# Lines that the keeper sends. EXITED is followed by the code, and OVER by the cap.
EXITED, STALLED, OVER, GONE = b"exited", b"stalled", b"over", b"gone"

SILENCE_SECONDS = 5.0
