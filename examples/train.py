"""One run of a sweep over learning rates. It can be evicted at any moment, and ends with the same weights.

printf '0.01\\n0.03\\n0.1\\n' > rates.txt
sublet run --each-line rates.txt -- python examples/train.py --lr {}
"""

import argparse
import hashlib
import os
import time
from pathlib import Path

import torch

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=0.01)
parser.add_argument("--epochs", type=int, default=20)
parser.add_argument(
    "--pause", type=float, default=0, help="seconds after each epoch, to leave time for an eviction"
)
args = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.set_num_threads(1)
torch.manual_seed(0)
inputs = torch.randn(2048, 16)
targets = torch.sin(inputs.sum(dim=1, keepdim=True) / 4)
model = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1)).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=args.lr, momentum=0.9)

folder = Path(os.environ.get("SUBLET_CHECKPOINT_DIR", "."))
checkpoint, done = folder / "state.pt", 0
if checkpoint.exists():
    state = torch.load(checkpoint, map_location="cpu")
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    torch.set_rng_state(state["random"])
    done = state["epoch"]
    print(f"resumed after epoch {done}")

for epoch in range(done + 1, args.epochs + 1):
    for batch in torch.randperm(len(inputs)).split(64):
        loss = torch.nn.functional.mse_loss(model(inputs[batch].to(device)), targets[batch].to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    state = {
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "random": torch.get_rng_state(),
    }
    torch.save(state | {"epoch": epoch}, folder / "draft")
    (folder / "draft").replace(checkpoint)  # the rename is what commits it
    print(f"epoch {epoch}: loss {loss.item():.5f}")
    time.sleep(args.pause)

weights = [weight.tolist() for weight in model.parameters()]
print(f"lr {args.lr}: weights {hashlib.sha256(repr(weights).encode()).hexdigest()[:16]}")
