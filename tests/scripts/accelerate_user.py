"""A script written for accelerate. It is run as it is under both classes."""

import torch
from accelerate.utils import DataLoaderConfiguration, GradientAccumulationPlugin, ProjectConfiguration, set_seed
from torch.utils.data import DataLoader

from zoo.plain import TiedAcrossBlocks, samples


class Counter:
    count = 0

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def train(Accelerator, folder, style, resume=False, **arguments):
    accelerator = Accelerator(
        gradient_accumulation_plugin=GradientAccumulationPlugin(num_steps=1 if style == "by hand" else 2),
        dataloader_config=DataLoaderConfiguration(split_batches=style == "split"),
        project_config=ProjectConfiguration(
            folder, automatic_checkpoint_naming=True, total_limit=1, iteration=int(resume)
        ),
        **arguments,
    )
    set_seed(int(resume))
    model, counter = TiedAcrossBlocks(), Counter()
    opt = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(opt, total_iters=30)
    loader, held_out = DataLoader(samples(19), 2, shuffle=style == "accumulate"), DataLoader(samples(7), 2)
    if style == "by hand":
        model, opt = accelerator.prepare_model(model), accelerator.prepare_optimizer(opt)
        loader, held_out = map(accelerator.prepare_data_loader, (loader, held_out))
        schedule = accelerator.prepare_scheduler(schedule)
    else:
        model, opt, loader, held_out, schedule, _ = accelerator.prepare(model, opt, loader, held_out, schedule, "text")
    accelerator.register_for_checkpointing(counter)
    if resume:
        accelerator.load_state()
    rates, norms = [], []
    for epoch in range(resume, 2):
        for number, batch in enumerate(accelerator.skip_first_batches(loader, epoch)):
            if style == "by hand" and number % 2 == 0 and number < 4:
                with accelerator.no_sync(model):
                    accelerator.backward(model(**batch))
                continue
            with accelerator.accumulate(model):
                with accelerator.autocast():
                    loss = model(**batch)
                accelerator.backward(loss)
                if accelerator.sync_gradients:
                    norms.append(accelerator.clip_grad_norm_(model.parameters(), 0.3).item())
                    accelerator.clip_grad_value_(model.parameters(), 0.05)
                opt.step()
                schedule.step()
                opt.zero_grad()
            counter.count += 1
            rates.append(schedule.get_last_lr()[0])
        if epoch == 0:
            accelerator.save_state(safe_serialization=style != "split")
    with torch.no_grad():
        rows = [accelerator.gather_for_metrics(accelerator.unwrap_model(model).encode(b["x"])) for b in held_out]
    with accelerator.main_process_first():
        state = {"rates": rates[-2:], "norms": norms[-2:], "count": counter.count, "rows": torch.cat(rows).tolist()}
    state["loss"] = [
        accelerator.reduce(loss.detach(), "mean").item(),
        *accelerator.gather(loss.detach()[None]).tolist(),
    ]
    state["weights"] = {key: value.tolist() for key, value in accelerator.get_state_dict(model).items()}
    accelerator.save_model(model, f"{folder}/model")
    accelerator.wait_for_everyone()
    accelerator.free_memory()
    return state
