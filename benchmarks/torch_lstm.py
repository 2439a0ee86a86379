"""`torch.nn.LSTM` at its best: no mask, a fused optimizer, and no other framework in its process."""

import numpy as np
import torch

from benchmarks.timing import Step


def step(x: np.ndarray, y: np.ndarray | None, units: int, directions: int, dtype: str) -> Step:
    """A step of training, or of inference if there are no targets."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    lstm = torch.nn.LSTM(x.shape[-1], units, batch_first=True, bidirectional=directions == 2, device=device)
    optimizer = torch.optim.Adam(lstm.parameters(), fused=True)

    def outputs() -> torch.Tensor:
        with torch.autocast(device, getattr(torch, dtype), enabled=dtype != "float32"):
            return lstm(torch.as_tensor(x, device=device))[0]

    def train() -> float:
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(outputs().float(), torch.as_tensor(y, device=device))
        loss.backward()
        optimizer.step()
        return loss.item()

    return torch.inference_mode()(lambda: outputs().cpu()) if y is None else train
