from harness import on_ranks
from harness.oracle import batches_for, train_alone
from zoo import real


@on_ranks(2, ["fsdp"], ["cpu", "sim"], timeout=40)
def test_first(job):
    for options in ({}, {"activation_checkpointing": True, "chunked_loss": True}):
        model, opt = job.start(real.llama, context_parallel=2, **options)
        for step in range(3):
            model(**batches_for(model, step, 1)[0][0]).loss.backward()
            opt.step()
            opt.zero_grad()
        job.assert_weights(model, train_alone(real.llama, 1))
