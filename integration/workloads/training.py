"""Trains a small network from a DataLoader with workers, and prints a digest of its weights."""

import hashlib
import os
import random
import time

import torch
from torch.utils.data import DataLoader, Dataset

EPOCHS = int(os.environ["EPOCHS"])


class Noisy(Dataset):
    def __len__(self):
        return 640

    def __getitem__(self, index):
        features = torch.randn(32) + index / 640 + random.random()
        return features, features[:4].sum(0, keepdim=True)


torch.manual_seed(1)
torch.set_num_threads(1)
layers = torch.nn.Linear(32, 64), torch.nn.ReLU(), torch.nn.Dropout(), torch.nn.Linear(64, 1)
model = torch.nn.Sequential(*layers)
optimizer = torch.optim.Adam(model.parameters())
loader = DataLoader(Noisy(), batch_size=32, shuffle=True, num_workers=2)
for epoch in range(EPOCHS):
    for features, target in loader:
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(features), target).backward()
        optimizer.step()
        time.sleep(float(os.environ["PAUSE"]))
    print("epoch", epoch, flush=True)
weights = b"".join(
    bytes(p.detach().view(torch.uint8).flatten().tolist()) for p in model.parameters()
)
print("weights", hashlib.sha256(weights).hexdigest())
