"""One run of the demo's sweep: fit a line to noisy points by gradient descent, on a simulated GPU."""

import random
import sys
import time

from sublet.simulated import occupy

EPOCHS = 40
# The arithmetic takes milliseconds. This spreads it out enough to watch.
_SECONDS_PER_EPOCH = 0.15


def main(learning_rate: float) -> None:
    occupy(memory_bytes=12 * 2**30)
    noise = random.Random(0)
    points = [(x, 3 * x + 2 + noise.gauss(0, 0.1)) for x in (noise.uniform(-1, 1) for _ in range(1000))]
    slope = offset = 0.0
    for epoch in range(1, EPOCHS + 1):
        errors = [(x, slope * x + offset - y) for x, y in points]
        slope -= learning_rate * 2 * sum(x * error for x, error in errors) / len(points)
        offset -= learning_rate * 2 * sum(error for _, error in errors) / len(points)
        loss = sum(error**2 for _, error in errors) / len(points)
        sys.stdout.write(f"epoch {epoch}/{EPOCHS} loss {loss:.4g}\n")
        time.sleep(_SECONDS_PER_EPOCH)


if __name__ == "__main__":
    main(float(sys.argv[1]))
