"""A script for stock accelerate, which knows nothing of shardwright. It leaves what `train.py` leaves."""

import json
import sys
from pathlib import Path

imported_for_us = sorted({"torch", "accelerate", "transformers"} & set(sys.modules))

import accelerate.accelerator  # noqa: E402
import torch  # noqa: E402
from accelerate import Accelerator  # noqa: E402

from zoo.plain import Net, samples  # noqa: E402


class Mine(Accelerator):
    pass


accelerator = Mine(cpu=True)
torch.manual_seed(0)
model = Net()
opt = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.01)
loader = torch.utils.data.DataLoader(samples(24), 4 // accelerator.num_processes)
model, opt, loader = accelerator.prepare(model, opt, loader)
for batch in loader:
    opt.zero_grad()
    accelerator.backward(model(**batch))
    opt.step()

report = {
    "size": accelerator.num_processes,
    "class": type(model).__name__,
    "one class": accelerate.Accelerator is accelerate.accelerator.Accelerator is Accelerator,
    "imported for us": imported_for_us + ["transformers"] * ("transformers" in sys.modules),
    "weights": {key: value.tolist() for key, value in accelerator.get_state_dict(model).items()},
}
Path(sys.argv[1], f"rank-{accelerator.process_index}.json").write_text(json.dumps(report))
