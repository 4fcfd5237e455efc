"""The main rank's `save_state` is the last thing that this script does. Its argument is the folder."""

import sys

import torch

from shardwright import Accelerator


def main():
    accelerator = Accelerator(cpu=True, engine="deepspeed", zero_stage=2)
    accelerator.register_save_state_pre_hook(lambda models, weights, folder: weights.pop())
    model = torch.nn.Linear(4, 4)
    model, opt = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9))
    accelerator.backward(model(torch.full((4,), 1.0 + accelerator.process_index)).sum())
    opt.step()
    if accelerator.is_main_process:
        accelerator.save_state(sys.argv[1])


main()
