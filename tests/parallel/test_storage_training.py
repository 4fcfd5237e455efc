from harness import on_ranks
from harness.oracle import adamw
from zoo.real import llama


@on_ranks(2, ["fsdp"])
def test_two(job):
    model, _ = job.assert_trains_as_alone(llama, tensor_parallel=2, max_grad_norm=0.1)
    assert any(p.to_local().shape != p.shape for p in model.parameters())
    job.assert_resumes_as_alone(llama, adamw, tensor_parallel=2)


@on_ranks(4, ["fsdp"])
def test_four(job):
    job.assert_trains_as_alone(llama, tensor_parallel=2, max_grad_norm=0.1)
    job.assert_trains_as_alone(llama, tensor_parallel=2, shard_size=1)
    job.assert_resumes_as_alone(llama, adamw, tensor_parallel=2)
