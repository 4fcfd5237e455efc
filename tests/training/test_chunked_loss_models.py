"""What `chunked_loss=True` follows of a model's code, what it refuses, and the libraries that it runs under."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import shardwright as sw
from harness import on_ranks, refusal, sgd, train_alone
from shardwright.planning.doubles.copies import Doubler
from zoo import real
from zoo.trainers import Pair, causal, dataset, texts, tokenizer

CLASSES = 11


class Scripted(nn.Module):
    """Its loss is `loss(model, logits, labels)`."""

    def __init__(self, loss, head=nn.Linear):
        super().__init__()
        self.embed, self.head, self.loss = nn.Embedding(CLASSES, 4), head(4, CLASSES), loss
        self.temperature, self.offset = nn.Parameter(torch.tensor(0.7)), nn.Parameter(torch.randn(1, CLASSES))

    def forward(self, tokens, labels=None):
        logits = self.head(self.embed(tokens))
        return logits if labels is None else self.loss(self, logits, labels)


def flat(logits, labels, **settings):
    return F.cross_entropy(logits.view(-1, logits.size(-1)), labels.reshape(-1), **settings)


def usual(model, logits, labels):
    return flat(logits, labels)


def edited(model, logits, labels):
    logits /= model.temperature
    logits[:, :, [0, 1]] = -30.0
    return flat(logits.mul_(3).tanh_(), labels)


def with_z_loss(model, logits, labels):
    hits = (logits.argmax(-1) == labels).float().mean()
    return flat(logits, labels) + logits.logsumexp(dim=-1).square().mean() + hits


LOSSES = {
    "capped": lambda m, x, y: flat(2 * torch.tanh(x.float() / 2), y),
    "learned scale and offset": lambda m, x, y: flat(m.offset + x / m.temperature, y),
    "scaled by row": lambda m, x, y: flat(x * y.clamp(min=1)[..., None] * torch.sigmoid(x), y),
    "shifted": lambda m, x, y: flat(x[..., :-1, :].contiguous(), y[:, 1:]),
    "masked": lambda m, x, y: F.cross_entropy(x[y > 3], y[y > 3]),
    "no rows": lambda m, x, y: F.cross_entropy(x[y > 99], y[y > 99], reduction="sum"),
    "padded vocabulary": lambda m, x, y: flat(x[..., :8].to(torch.float64), y.clamp(max=7)),
    "classes second": lambda m, x, y: nn.CrossEntropyLoss()(x.permute(1, 2, 0), y.T),
    "weighted": lambda m, x, y: flat(x, y, weight=torch.arange(1.0, CLASSES + 1), label_smoothing=0.2),
    "by token": lambda m, x, y: (flat(x, y, reduction="none") * torch.arange(y.numel())).mean(),
    "soft": lambda m, x, y: F.cross_entropy(x.flatten(0, 1), m.offset.softmax(-1).expand(y.numel(), -1)),
    "nll": lambda m, x, y: F.nll_loss(F.log_softmax(x, dim=-1).flatten(0, 1), y.flatten()),
    "gathered": lambda m, x, y: -x.log_softmax(-1).gather(-1, y.clamp(min=0)[..., None]).mean(),
    "edited": edited,
    "z-loss": with_z_loss,
}


def batch():
    tokens = torch.randint(CLASSES, (3, 7), generator=torch.Generator().manual_seed(0))
    return tokens, tokens.roll(1).masked_fill(tokens % 4 == 0, -100)


def chunked(model, **options):
    return sw.normalize(model, device="cpu", chunked_loss=True, **options)


def assert_same_loss_and_gradients(model, *inputs, **named):
    results = []
    for each in (chunked(copy.deepcopy(model)), model):
        torch.manual_seed(0)
        output = each(*inputs, **named)
        loss = getattr(output, "loss", output)
        (3 * loss).backward(retain_graph=True)
        loss.backward()
        results.append((loss, {name: param.grad for name, param in each.named_parameters()}))
    torch.testing.assert_close(*results, equal_nan=True, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("name", LOSSES)
def test_the_loss_and_gradients_are_the_models_own(name):
    assert_same_loss_and_gradients(Scripted(LOSSES[name]), *batch())


@pytest.mark.parametrize("divided", [False, True])
def test_a_batch_without_any_label_has_torchs_loss_and_gradients_of_zero(divided):
    def loss(model, logits, labels):
        return flat(logits, labels, reduction="sum") / (labels >= 0).sum() if divided else flat(logits, labels)

    assert_same_loss_and_gradients(Scripted(loss), batch()[0], torch.full((3, 7), -100))


class Normalized(nn.Linear):
    def forward(self, x):
        return 5 * F.linear(x, F.normalize(self.weight).to(x.dtype), self.bias)


def test_a_head_with_a_forward_of_its_own_is_followed():
    assert_same_loss_and_gradients(Scripted(usual, Normalized), *batch())


def test_a_head_may_be_the_last_of_a_list_of_blocks():
    model = Scripted(usual)
    model.embed = nn.Embedding(CLASSES, 16)
    model.head = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, CLASSES))
    assert_same_loss_and_gradients(model, *batch())


def test_an_adapter_on_the_head_draws_the_same_dropout():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["head"], lora_dropout=0.5, init_lora_weights=False)
    assert_same_loss_and_gradients(peft.get_peft_model(Scripted(usual), config), *batch())


def test_small_gradients_survive_fp16_under_a_loss_scale():
    gradients = []
    model = Scripted(usual)
    with torch.no_grad():
        model.head.bias[0] = -20  # a probability that fp16 cannot hold unscaled
    tokens = batch()[0].clamp(min=1)
    for each in (chunked(copy.deepcopy(model)), model):
        with torch.autocast("cpu", torch.float16):
            (each(tokens, tokens) * 2**15).backward()
        gradients.append(each.head.bias.grad[0])
    assert gradients[1] > 0
    torch.testing.assert_close(*gradients, atol=0, rtol=0.05)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("Gemma2ForCausalLM", {"final_logit_softcapping": 0.2, "head_dim": 8}),
        ("CohereForCausalLM", {"logit_scale": 7.0}),
        ("GraniteForCausalLM", {"logits_scaling": 0.1}),
    ],
)
def test_capped_and_scaled_logits(kind, settings):
    kind = getattr(pytest.importorskip("transformers"), kind)
    model = kind(kind.config_class(**real.TEXT, num_key_value_heads=2, **settings))
    assert_same_loss_and_gradients(model, batch()[0], labels=batch()[1])


def test_experts_that_are_multiplied_in_groups_are_proved():
    model = real.mixtral(experts_implementation="grouped_mm", output_router_logits=True)
    assert_same_loss_and_gradients(model, batch()[0], labels=batch()[1])


class Wide(nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.embed, self.mix, self.head = nn.Embedding(8191, 1024), nn.LayerNorm(1024), nn.Linear(1024, 8191)
        self.head.weight, self.loss = self.embed.weight, loss

    def forward(self, tokens, labels):
        return self.loss(self, self.head(self.mix(self.embed(tokens))), labels)


def test_a_large_head_is_proved_without_being_built():
    def detaches_one_class(model, logits, labels):
        return (
            flat(logits, labels)
            + 50 * (logits if torch.is_tensor(logits) else logits.detach())[..., -1:].sum(-1).mean()
        )

    model = Wide(usual)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        chunked(model)
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) < model.head.weight.nbytes / 8
    with refusal("the gradient differed"):
        chunked(Wide(detaches_one_class))


def test_a_product_with_a_large_made_up_matrix_is_that_of_its_values():
    layer = Doubler(torch.device("cpu")).copy(nn.Linear(1024, 8191, device="meta"))
    hidden, upstream, results = torch.randn(2, 3, 1024, requires_grad=True), torch.randn(2, 3, 8191), []
    for weight in (layer.weight, layer.weight.contiguous()):
        output = F.linear(hidden, weight, layer.bias)
        results.append((output, torch.autograd.grad(output, [hidden, layer.bias], upstream)))
    torch.testing.assert_close(*results, atol=1e-4, rtol=0)
    assert layer(hidden[:0]).shape == (0, 3, 8191)


def test_the_proof_leaves_the_random_streams_and_the_config_alone():
    transformers = pytest.importorskip("transformers")
    model = transformers.BertForMaskedLM(transformers.BertConfig(**real.TEXT))
    streams, config = torch.get_rng_state(), model.config.to_dict()
    chunked(model)
    assert torch.equal(torch.get_rng_state(), streams)
    assert model.config.to_dict() == config


def only_if_a_tensor(model, logits, labels):
    return flat(logits * 2 if torch.is_tensor(logits) else logits, labels)


def edits_a_view(model, logits, labels):
    logits[:, 1:].mul_(2)
    return flat(logits, labels)


@pytest.mark.parametrize(
    ("loss", "cause"),
    [
        (only_if_a_tensor, "the loss differed from the model's own"),
        (edits_a_view, "`mul_`"),
        (lambda m, x, y: flat(x.softmax(1), y), "`softmax`"),
        (lambda m, x, y: flat(x, y) + x.std(), "`std`"),
        (lambda m, x, y: F.mse_loss(x, F.one_hot(y, CLASSES).float()), "`mse_loss`"),
        (lambda m, x, y: m.offset.sum(), "no cross-entropy took the output of its head, model.head"),
    ],
)
def test_what_cannot_be_chunked_is_refused_at_once(loss, cause):
    with refusal("Scripted", cause, "chunked_loss out"):
        chunked(Scripted(loss))


def test_a_model_without_a_head_or_labels_is_refused_unless_it_comes_with_one_that_has_them():
    with refusal("no output layer"):
        chunked(nn.Embedding(3, 3))
    with refusal("takes no labels", "targets"):
        chunked(nn.Sequential(nn.Linear(3, 3)))
    sw.normalize(nn.Sequential(nn.Linear(3, 3)), Scripted(usual), device="cpu", chunked_loss=True)


class Listener(Scripted):
    """It takes no tokens, so its proof waits for a batch."""

    def forward(self, sound, labels):
        return self.loss(self, self.head(sound), labels)


def test_a_model_that_takes_no_tokens_is_proved_on_its_first_batch():
    sound, labels = torch.randn(3, 7, 4), batch()[1]
    assert_same_loss_and_gradients(Listener(usual), sound, labels)
    model = chunked(Listener(only_if_a_tensor))
    for given in (labels, torch.full_like(labels, -100)):
        with refusal("Listener", "differed from the model's own"):
            model(sound, given)


@on_ranks(1, ["single"])
def test_a_large_head_is_proved_on_the_device_of_its_first_batch(job):
    def make():
        return Listener(usual, lambda *_: nn.Linear(1024, 8191))

    sound, labels = torch.randn(3, 7, 1024), batch()[1]
    model, _ = job.start(make, chunked_loss=True)
    assert model(sound, labels).item() == pytest.approx(job.build_alone(make)(sound, labels).item(), abs=1e-4)


def test_the_copy_that_waits_for_a_batch_is_no_hidden_part_of_the_model():
    model = Listener(usual)
    names = [name for name, _ in model.named_modules()]
    assert [name for name, _ in chunked(chunked(model)).named_modules()] == names


def test_dora_on_the_head_is_refused():
    peft = pytest.importorskip("peft")
    with refusal("cannot chunk the loss of PeftModel"):
        chunked(peft.get_peft_model(Scripted(usual), peft.LoraConfig(r=2, target_modules=["head"], use_dora=True)))


def test_a_quantized_head_whose_bias_trains_is_refused_until_that_is_frozen():
    bnb = pytest.importorskip("bitsandbytes")

    def make(trains):
        torch.manual_seed(0)
        model = Scripted(usual)
        model.embed = nn.Embedding(CLASSES, 64)
        model.head = bnb.nn.Linear4bit(64, CLASSES, compute_dtype=torch.float32, quant_type="nf4").to("cpu")
        model.head.bias.requires_grad_(trains)
        return model

    with refusal("model.head", "quantized and has a bias that trains", "Freeze the bias"):
        chunked(make(trains=True))
    model = chunked(make(trains=False))
    model.head.bias.requires_grad_()
    with refusal("model.head", "quantized and has a bias that trains", "Freeze the bias"):
        model(*batch())
    assert_same_loss_and_gradients(make(trains=False), *batch())


def test_a_hook_that_uses_the_logits_is_refused_until_it_is_removed():
    model = chunked(Scripted(usual))
    hook = model.head.register_forward_hook(lambda module, args, output: output * 2)
    with refusal("a forward hook of its head", "Remove the hook"):
        model(*batch())
    hook.remove()
    assert pickle.loads(pickle.dumps(model))(*batch()) == model(*batch())


def test_a_head_inside_a_recomputed_block_is_refused_until_other_blocks_are_named():
    def make():
        return Scripted(usual, lambda *sizes: nn.Sequential(nn.Linear(4, 4), nn.Linear(*sizes)))

    with refusal("model.head.1", "in the block model.head", "blocks="):
        chunked(make(), activation_checkpointing=True, blocks=["head"])
    chunked(make(), activation_checkpointing=True, blocks=["head.0"])(*batch()).backward()


def test_a_second_derivative_is_refused():
    model = chunked(Scripted(usual))
    with refusal("create_graph"):
        torch.autograd.grad(model(*batch()), model.head.weight, create_graph=True)


def test_training_without_labels_is_told_that_it_saves_nothing():
    model = chunked(Scripted(usual))
    with pytest.warns(UserWarning, match="builds whole logits in spite of chunked_loss"):
        assert model(batch()[0]).shape == (3, 7, CLASSES)


def assert_has_no_logits(model):
    with refusal("logits are absent"), torch.no_grad():
        model(**real.tokens(torch.Generator())).logits.argmax(-1)


@pytest.mark.sampled(1)
@on_ranks(2, ["ddp", "fsdp"])
def test_a_trainer_trains_and_its_metrics_get_logits(job):
    def metrics(prediction):
        return {"mean": float(prediction.predictions.mean())}

    pair = causal(job, keywords=lambda: {"compute_metrics": metrics}, gradient_accumulation_steps=2)
    with pair.stock() as stock:
        stock.train()
        expected = stock.evaluate(texts(4))
    ours = pair.ours(options={"chunked_loss": True})
    ours.train()
    pair.assert_same(ours, stock)
    found = ours.evaluate(texts(4))
    for key in ("eval_loss", "eval_mean"):
        assert found[key] == pytest.approx(expected[key], abs=1e-5)
    assert_has_no_logits(ours.model)


@pytest.mark.slow
@on_ranks(2, ["fsdp"])
def test_trls_sft_trainer_keeps_its_own_chunks(job):
    trl = pytest.importorskip("trl")

    def make(cls, args):
        return cls(real.llama(), args, train_dataset=dataset(16, "text"), processing_class=tokenizer())

    pair = Pair(job, trl.SFTTrainer, make, trl.SFTConfig, bf16=False)
    stock, ours = pair.trained_stock(), pair.ours(options={"chunked_loss": True})
    ours.train()
    pair.assert_same(ours, stock, keys=("loss", "mean_token_accuracy"))


@on_ranks(2, ["zero3"])
def test_an_accelerator_chunks_a_model_that_was_normalized_before(job):
    pytest.importorskip("accelerate")
    accelerator = sw.Accelerator(**job.options, chunked_loss=True)
    model = sw.normalize(job.build(real.llama), device=job.device_type, chunked_loss=True)
    model, opt = accelerator.prepare(model, sgd(model))
    job.run(model, opt, backward=accelerator.backward)
    job.assert_weights(model, train_alone(real.llama, job.size))
    assert_has_no_logits(model)
