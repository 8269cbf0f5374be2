"""A trainer whose data set is its own. After each report it waits for a line."""

import json
import os
import signal
import sys

import torch

from feedline.plugin._dataloader.private_service import private_service
from feedline.plugin.pytorch import DataLoader


class Noise(torch.utils.data.Dataset):
    def __len__(self):
        return 60

    def __getitem__(self, index):
        if index == 59:
            print("the last sample", file=sys.stderr)
        return torch.rand(2)


def report(value):
    print(json.dumps(value), flush=True)
    sys.stdin.readline()


signal.signal(signal.SIGINT, lambda *_: None)  # as a notebook's kernel outlives it
loader = DataLoader(Noise(), 3, shuffle=True, num_workers=1)
if not (brief := os.fork()):
    sys.exit()
os.waitpid(brief, 0)
if not (lasting := os.fork()):
    while True:
        signal.pause()

service, loop = private_service(), iter(loader)
first = [next(loop).tolist() for _ in range(2)]
client = service.started().client
report({"service": service.process.pid, "fork": lasting, "url": client.url, "token": service._token})
first += [batch.tolist() for batch in loop]
loader.set_epoch(0)
report([first, [batch.tolist() for batch in loader]])
