"""cuDNN moves a recurrent layer's weights into one buffer, which must not part them from their engine."""

import pickle

import torch
from safetensors.torch import load_file
from torch import nn

import shardwright as sw
from harness import ALL, assert_close, on_ranks, sgd, train_alone
from zoo.plain import WIDTH, Net


class Lstm(Net):
    def __init__(self):
        super().__init__()
        self.rnn = nn.LSTM(WIDTH, WIDTH // 2, num_layers=2, bidirectional=True)

    def features(self, x):
        return self.encode(self.rnn(x)[0])


class GruThatFlattens(Lstm):
    def __init__(self):
        super().__init__()
        self.rnn = nn.GRU(WIDTH, WIDTH)

    def features(self, x):
        self.rnn.flatten_parameters()
        return super().features(x)


@on_ranks(2, ALL, make=[Lstm, GruThatFlattens])
def test_a_recurrent_layer_trains_as_in_one_process(job, make):
    job.assert_trains_as_alone(make)


@on_ranks(2, ALL)
def test_weights_that_came_flattened_resume_and_export(job):
    def start():
        model = job.build(Lstm).to(job.device)
        return job.prepare(model, sgd(model))

    model, opt = start()
    job.run(model, opt, range(1))
    sw.save(job.folder / "run", model, opt)
    model, opt = start()
    sw.load(job.folder / "run", model, opt)
    job.run(model, opt, range(1, 3))
    sw.export(model, job.folder / "out")
    assert_close(load_file(job.folder / "out/model.safetensors"), train_alone(Lstm, job.size).state_dict())


@on_ranks(2, ["single", "ddp"])
def test_whole_weights_are_flattened_as_moving_the_model_would(job):
    model, _ = job.start(Lstm)
    assert len({param.untyped_storage().data_ptr() for param in model.rnn.parameters()}) == 1


@on_ranks(2, ["zero1", "fairscale2"])
def test_a_layer_that_is_held_in_place_still_pickles(job):
    model, _ = job.start(Lstm)
    inputs = torch.ones(2, WIDTH, device=job.device)
    assert torch.equal(pickle.loads(pickle.dumps(model.rnn))(inputs)[0], model.rnn(inputs)[0])


class StartsFromZeros(Lstm):
    def first_state(self):
        return torch.zeros(4, 1, WIDTH // 2, device=sw.device_of(self))

    def features(self, x):
        lengths = torch.full((1,), len(x), device=x.device)
        packed = nn.utils.rnn.pack_padded_sequence(x[:, None], lengths.cpu())
        return self.encode(self.rnn(packed, (self.first_state(), self.first_state()))[0].data)


@on_ranks(2, ["ddp", "fsdp", "zero3"])
def test_the_documented_ways_to_make_a_state_and_to_pack_work(job):
    job.assert_trains_as_alone(StartsFromZeros)


@on_ranks(2, ["zero3"])
def test_a_state_may_be_made_like_a_released_weight(job):
    model, _ = job.start(Lstm)
    assert torch.equal(next(model.parameters()).new_zeros(2, 3), torch.zeros(2, 3, device=job.device))
