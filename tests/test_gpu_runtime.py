"""What CUDA and HIP share, on a fake GPU behind each."""

import gc

import numpy as np
import pytest
import test_control
from fake_gpu import FakeGpu
from support import Builder, assert_all_close, integers, reference

import tilewright
from tilewright.runtime import arrays
from tilewright.targets import TARGETS


@pytest.fixture(params=["sm_80", "gfx942"])
def card(request, monkeypatch):
    gc.collect()  # what a real GPU gave goes back to it first
    yield FakeGpu(monkeypatch, TARGETS[request.param])
    gc.collect()  # while the fake can still take back what it gave


@pytest.fixture(scope="module")
def classifier():
    b = Builder()
    rows = b.Softmax(b.Gather(b.weight(50, 16), b.input("ids", ["count"], np.int64)))
    return b.model(b.Softmax(b.MatMul(rows, b.weight(16, 8))))


def _count(card, ending):
    return sum(count for name, count in card.calls.items() if name.endswith(ending))


def test_repeated_sizes_replay_a_graph_that_follows_its_memory(card, classifier):
    model, expected = tilewright.compile(classifier, target=card.target.device), reference(classifier)
    assert model.target == card.target.name
    seen = []
    for seed, count in enumerate([3, 3, 3, 40, 3, 0]):  # the fourth call outgrows the memory
        ids = integers(0, 50, count, seed=seed)
        assert_all_close(model(ids), expected(ids))
        seen.append((_count(card, "GraphLaunch"), _count(card, "NodeSetParams") > 0))
    assert seen == [(0, False), (1, False), (2, False), (2, False), (3, True), (3, True)]


def test_a_fault_is_raised_once(card, classifier):
    model = tilewright.compile(classifier, target=card.target.device)
    with pytest.raises(tilewright.Error, match="out of range"):
        model([1, 50])
    assert_all_close(model([1, 49]), reference(classifier)(np.array([1, 49])))


def test_a_run_is_queued_on_the_callers_stream_and_memory(card, classifier):
    executable, binding = tilewright.compile(classifier, target=card.target.device).prepare((5,))
    stream, outputs = card.new(None), []
    for seed in range(3):
        ids, (output,) = integers(0, 50, 5, seed=seed), binding.empty_outputs()
        tensors = [ids, output, *binding.program.constants, arrays.aligned_bytes(binding.slot_offsets[-1])]
        card.memory |= {arrays.address_of(x): x.reshape(-1).view(np.uint8) for x in tensors}
        *addresses, workspace = map(arrays.address_of, tensors)
        executable.run_at(binding, addresses + binding.slot_addresses(workspace), stream)
        outputs.append(([output], reference(classifier)(ids)))
    assert not _count(card, "Synchronize")
    card.wait(stream)
    for pair in outputs:
        assert_all_close(*pair)


def test_a_dropped_model_gives_everything_back(card, classifier):
    model, before = tilewright.compile(classifier, target=card.target.device), set(card.objects)
    for _ in range(2):
        model([1, 2])
    del model
    gc.collect()
    assert (card.memory, set(card.objects)) == ({}, before)


@pytest.mark.parametrize(
    "test", [test_control.test_arms_may_differ_in_size_and_only_one_runs, test_control.test_a_scan_stacks_its_results]
)
def test_control_flow(card, test):
    test({"target": card.target.device})


def test_code_for_another_card_is_refused(card, classifier):
    other, message = {"cuda": ("sm_90a", "the GPU has 8.0"), "hip": ("gfx950", "is a gfx942")}[card.target.device]
    with pytest.raises(tilewright.Error, match=message):
        tilewright.compile(classifier, target=other)([1])
