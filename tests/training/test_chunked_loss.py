"""`chunked_loss=True` on the engines: plain PyTorch's weights, a fraction of the memory, and no more traffic."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import shardwright as sw
from harness import ALL, SHARDED_WEIGHTS, on_ranks, refusal, sgd, train_alone
from zoo import real


class Plain(nn.Module):
    """Its two Linears are siblings, so the head is a block of its own."""

    def __init__(self, classes=51):
        super().__init__()
        self.embed, self.mix, self.head = nn.Embedding(classes, 16), nn.Linear(16, 16), nn.Linear(16, classes)

    def forward(self, tokens, targets=None):
        logits = self.head(self.mix(self.embed(tokens)).tanh())
        return logits if targets is None else F.cross_entropy(logits.transpose(1, 2), targets)

    def batch(self, generator):
        """The ranks get different numbers of tokens, and so of chunks."""
        length = int(torch.randint(1, 12, (), generator=generator))
        return dict(zip(("tokens", "targets"), torch.randint(51, (2, 2, length), generator=generator), strict=True))


def without_blocks():
    model = Plain()
    model.mix = nn.LayerNorm(16)
    return model


def untied(**settings):
    return real.llama(tie_word_embeddings=False, **settings)


def with_lora_head(base):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(
        base, peft.LoraConfig(r=2, target_modules=["q_proj", "lm_head"], init_lora_weights=False)
    )
    model.batch = real.tokens
    return model


def lora_head():
    return with_lora_head(untied())


def saved_head():
    return real.lora_of(untied(), modules_to_save=["lm_head"])


def trained_tokens():
    return real.lora_of(real.llama(), trainable_token_indices=list(range(5, 30)))


def experts():
    return real.mixtral(output_router_logits=True, router_aux_loss_coef=0.5)


@on_ranks(2, ALL, make=[real.llama, Plain])
def test_a_chunked_model_trains_as_in_one_process(job, make):
    job.assert_trains_as_alone(make, chunked_loss=True, accumulate=2)


@pytest.mark.sampled(3)
@on_ranks(2, SHARDED_WEIGHTS, make=[untied, lora_head, saved_head, real.lora, real.bert, real.t5])
def test_each_kind_of_head_trains_sharded(job, make):
    job.assert_trains_as_alone(make, chunked_loss=True)


@pytest.mark.sampled(1)
@on_ranks(2, ["ddp", *SHARDED_WEIGHTS])
def test_a_tied_head_of_which_some_tokens_train_is_chunked_with_its_adapter_on_or_off(job):
    model, opt = job.start(trained_tokens, chunked_loss=True)
    job.run(model, opt)
    oracle, batch = train_alone(trained_tokens, job.size), job.batch(model)
    job.assert_weights(model, oracle)
    for each in (model, oracle):
        each.base_model.disable_adapter_layers()
    with torch.no_grad():
        assert model(**batch).loss.item() == pytest.approx(oracle(**batch).loss.item(), abs=1e-5)


@pytest.mark.sampled(1)
@on_ranks(2, SHARDED_WEIGHTS, ["cpu"])
def test_an_auxiliary_loss_is_kept(job):
    job.assert_trains_as_alone(experts, chunked_loss=True)


@pytest.mark.sampled(1)
@on_ranks(2, ["ddp", *SHARDED_WEIGHTS], make=[lora_head, Plain])
def test_it_goes_with_activation_checkpointing(job, make):
    job.assert_trains_as_alone(make, chunked_loss=True, activation_checkpointing=True)


@pytest.mark.slow
@on_ranks(2, ["single", *SHARDED_WEIGHTS], ["cpu"], timeout=200, make=[Plain, without_blocks])
def test_it_goes_with_compile(job, make):
    compile_for_real = torch.compile
    with pytest.MonkeyPatch.context() as patch:  # the tracer is what meets our code, and inductor takes a minute
        patch.setattr(torch, "compile", lambda function: compile_for_real(function, backend="aot_eager"))
        job.assert_trains_as_alone(make, chunked_loss=True, compile=True)


def some_ranks_without_labels(model, batch):
    labels = batch["labels"].masked_fill(batch["labels"] % 3 == 0, -100)
    if batch["input_ids"][0, 0] % 2:
        labels = torch.full_like(labels, -100)
    return model(batch["input_ids"], labels=labels, shift_labels=labels.flip(1), num_items_in_batch=20).loss


@pytest.mark.sampled(1)
@on_ranks(2, ["ddp", *SHARDED_WEIGHTS])
def test_ignored_labels_shifted_labels_and_a_count_of_items_are_followed(job):
    job.assert_trains_as_alone(untied, loss=some_ranks_without_labels, chunked_loss=True, accumulate=2)


@on_ranks(2, ["ddp", *SHARDED_WEIGHTS], precision=["bf16", "fp16"])
def test_mixed_precision_trains_as_without_chunks(job, precision):
    weights = []
    for chunked in (False, True):
        model, opt = job.start(lora_head if precision == "bf16" else untied, precision=precision, chunked_loss=chunked)
        job.run(model, opt, backward=sw.backward)
        assert opt.steps == 3
        weights.append(job.weights(model))
    torch.testing.assert_close(*weights, atol=3e-3 if precision == "bf16" else 3e-4, rtol=0)


@pytest.mark.slow
@on_ranks(2, SHARDED_WEIGHTS, ["cpu"], make=[lora_head, Plain])
def test_fp16_computes_the_logits_again_from_a_head_that_was_freed_meanwhile(job, make):
    weights = []
    for chunked in (False, True):
        options = {"reshard": "forward"} if job.engine == "fsdp" else {}
        model, opt = job.start(make, precision="fp16", activation_checkpointing=True, chunked_loss=chunked, **options)
        job.run(model, opt, accumulate=2, backward=sw.backward)
        weights.append(job.weights(model))
    torch.testing.assert_close(*weights, atol=1e-3, rtol=0)


@pytest.mark.sampled(2)
@on_ranks(2, ["single", *SHARDED_WEIGHTS])
def test_a_large_vocabulary_needs_under_two_fifths_of_the_memory_and_no_more_traffic(job):
    tokens = torch.arange(512, device=job.device).view(8, 64)
    peaks, costs = [], []
    for chunked in (True, False):
        before = torch.accelerator.memory_allocated()
        model, opt = job.start(lambda: untied(vocab_size=4096), chunked_loss=chunked)
        torch.accelerator.reset_peak_memory_stats()
        for _ in range(3):
            with job.counting() as counts:
                model(tokens, labels=tokens).loss.backward()
            opt.step()
            opt.zero_grad()
        peaks.append(torch.accelerator.max_memory_allocated() - before)
        costs.append([counts[name] for name in ("collectives", "collective_bytes", "syncs")])
    assert peaks[0] <= 0.4 * peaks[1]
    assert peaks[0] < 512 * 4096 * 4  # the logits alone
    assert costs[0] == costs[1]


@pytest.mark.sampled(1)
@on_ranks(2, ["ddp", *SHARDED_WEIGHTS])
def test_only_a_call_with_labels_has_no_logits(job):
    model, opt = job.start(real.llama, chunked_loss=True)
    job.run(model, opt)
    oracle, batch = train_alone(real.llama, job.size).eval(), job.batch(model)
    expected, tokens = oracle(**batch), batch["input_ids"]
    model.eval()
    with torch.no_grad():
        output = model(**batch)
        assert float(output.loss) == pytest.approx(expected.loss.item(), abs=1e-5)
        assert "chunked_loss=True" in repr(output.logits)
        for use in (lambda x: x.shape, lambda x: x[0], lambda x: x / 2, lambda x: torch.argmax(x, -1), len):
            with refusal("logits are absent", "chunked_loss=True", "without labels"):
                use(output.logits)
        torch.testing.assert_close(model(tokens).logits.cpu(), expected.logits, atol=1e-5, rtol=0)
    assert model.generate(**batch, max_new_tokens=2).tolist() == oracle.generate(tokens, max_new_tokens=2).tolist()


@pytest.mark.sampled(1)
@on_ranks(2, SHARDED_WEIGHTS)
def test_it_is_unsharded_copied_saved_and_loaded(job):
    model, opt = job.start(Plain, chunked_loss=True)
    job.run(model, opt, [0])
    batch, oracle = job.batch(model), train_alone(Plain, job.size, steps=1)
    with sw.unsharded(model):
        for each in (model, copy.deepcopy(model)):
            assert each(**batch).item() == pytest.approx(oracle(**batch).item(), abs=1e-5)
    sw.save(job.folder, model, opt)
    model, opt = job.start(Plain, chunked_loss=True)
    sw.load(job.folder, model, opt)
    job.run(model, opt, [1, 2])
    job.assert_weights(model, train_alone(Plain, job.size))


@pytest.mark.sampled(1)
@on_ranks(2, ["ddp", *SHARDED_WEIGHTS], ["cpu"])
def test_an_exported_model_has_the_trained_weights_and_whole_logits(job):
    model, opt = job.start(real.llama, chunked_loss=True)
    job.run(model, opt)
    sw.export(model, job.folder)
    oracle, batch = train_alone(real.llama, job.size), job.batch(model)
    loaded = type(oracle).from_pretrained(job.folder)
    torch.testing.assert_close(loaded.state_dict(), oracle.state_dict(), atol=1e-5, rtol=0)
    torch.testing.assert_close(loaded(**batch).logits, oracle(**batch).logits, atol=1e-5, rtol=0)
    with refusal("logits are absent"), torch.no_grad():
        model(**batch).logits.argmax(-1)


@on_ranks(2, ["fsdp"])
def test_a_model_on_the_meta_device_is_proved_and_trains(job):
    if job.rank == 0:
        job.build_alone(untied).save_pretrained(job.folder)
    sw.world(job.device_type).barrier()
    with torch.device("meta"):
        model = untied()
    model, opt = job.prepare(model, sgd(model), weights=str(job.folder), chunked_loss=True)
    job.run(model, opt)
    job.assert_weights(model, train_alone(untied, job.size))


@on_ranks(2, ["single", "fsdp"], ["cpu"])
def test_a_four_bit_head_with_an_adapter_trains_as_in_one_process(job):
    bnb = pytest.importorskip("bitsandbytes")

    def make():
        base = untied(hidden_size=64, vocab_size=64)
        head = bnb.nn.Linear4bit(64, 64, bias=False, compute_dtype=torch.float32, quant_type="nf4")
        base.lm_head, base.is_loaded_in_4bit = head.to("cpu"), True
        return with_lora_head(base)

    model, opt = job.start(make, chunked_loss=True)
    job.run(model, opt)
    weights, oracle = job.weights(model), train_alone(make, job.size)
    for name, param in oracle.named_parameters():
        if param.requires_grad:
            torch.testing.assert_close(weights[name], param.detach(), atol=1e-5, rtol=0)


class ReadsLogits(Plain):
    def forward(self, tokens, targets):
        logits = self.head(self.embed(tokens))
        return F.cross_entropy((logits - logits.mean(1, keepdim=True)).transpose(1, 2), targets)


@on_ranks(2, ["fsdp"])
def test_a_model_that_needs_whole_logits_is_refused_on_every_rank_before_it_is_changed(job):
    model = job.build(ReadsLogits)
    with refusal("ReadsLogits", "`mean`", "leave chunked_loss out"):
        job.prepare(model, sgd(model), chunked_loss=True)
    job.assert_untouched(model, ReadsLogits)
