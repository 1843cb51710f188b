"""MiniLM, ResNet-50, MobileNetV2 and GPT-2, as PyTorch modules and as ONNX files."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
import onnx
import torch
import transformers

Tensors = tuple[torch.Tensor, ...]
MINILM, GPT2 = "sentence-transformers/all-MiniLM-L6-v2", "openai-community/gpt2"


class Network(NamedTuple):
    proto: onnx.ModelProto
    cases: dict[str, Tensors]  # inputs, in order
    vision: torch.nn.Module | None = None  # the peer on a GPU, where there is one


class _Adapter(torch.nn.Module):
    """A Hugging Face model behind plain tensors."""

    def __init__(self, model: torch.nn.Module, call: Callable[..., Any]) -> None:
        super().__init__()
        self.model, self.call = model, call

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.call(self.model, *inputs)


def _load(kind: Any, name: str, config: Any, random_weights: bool) -> torch.nn.Module:
    torch.manual_seed(0)
    if random_weights:
        return kind._from_config(config, attn_implementation="eager").eval()
    return kind.from_pretrained(name, attn_implementation="eager").eval()


def _export(module: torch.nn.Module, example: Tensors, dynamic: list[dict[int, str]]) -> onnx.ModelProto:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        torch.onnx.export(module.eval(), example, path, dynamic_shapes=(tuple(dynamic),), verbose=False)
        return onnx.load(path)


def tokens(batch: int, length: int) -> Tensors:
    ids = torch.randint(1000, 30000, (batch, length))
    return ids, torch.ones_like(ids), torch.zeros_like(ids)


def minilm_module(random_weights: bool) -> torch.nn.Module:
    config = transformers.BertConfig(hidden_size=384, num_hidden_layers=6, intermediate_size=1536)
    model = _load(transformers.BertModel, MINILM, config, random_weights)
    return _Adapter(model, lambda model, *inputs: model(*inputs).last_hidden_state)


def minilm(random_weights: bool) -> Network:
    if random_weights:
        proto = _export(minilm_module(random_weights), tokens(2, 9), [{0: "batch", 1: "length"}] * 3)
    else:
        proto = onnx.load(huggingface_hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    shapes = (1, 1), (1, 16), (3, 77), (1, 128), (16, 128)
    return Network(proto, {f"MiniLM {batch}x{length}": tokens(batch, length) for batch, length in shapes})


def _gather_statistics(model: torch.nn.Module) -> None:
    """Without real ones, the activations of a network with random weights grow or fade with every block."""
    for layer in model.modules():
        layer.momentum = None
    model.train()(torch.randn(4, 3, 224, 224))


def mobilenet() -> Network:
    """With random weights."""
    config = transformers.MobileNetV2Config(num_labels=1000, tf_padding=False)
    _gather_statistics(model := _load(transformers.MobileNetV2ForImageClassification, "", config, random_weights=True))
    module = _Adapter(model, lambda model, image: model(image).logits)
    proto = _export(module, (torch.randn(2, 3, 224, 224),), [{0: "batch"}])
    return Network(proto, {"MobileNetV2, batch 1": (torch.randn(1, 3, 224, 224),)}, module)


def resnet_module(random_weights: bool) -> torch.nn.Module:
    config = transformers.ResNetConfig(num_labels=1000)
    model = _load(transformers.ResNetForImageClassification, "microsoft/resnet-50", config, random_weights)
    if random_weights:
        _gather_statistics(model)
        for name, scale in model.named_parameters():
            if name.endswith("layer.2.normalization.weight"):  # as in a trained network, a block adds only a little
                torch.nn.init.uniform_(scale, 0.1, 0.3)
    return _Adapter(model, lambda model, image: model(image).logits)


def resnet(random_weights: bool, batches: tuple[int, ...]) -> Network:
    module = resnet_module(random_weights)
    proto = _export(module, (torch.randn(2, 3, 224, 224),), [{0: "batch"}])
    return Network(proto, {f"ResNet-50, batch {n}": (torch.randn(n, 3, 224, 224),) for n in batches}, module)


def gpt2_module(random_weights: bool) -> torch.nn.Module:
    config = transformers.GPT2Config()

    def step(model: torch.nn.Module, ids: torch.Tensor, *past: torch.Tensor) -> Tensors:
        cache = transformers.DynamicCache()
        for layer in range(config.n_layer):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        logits = model(ids, past_key_values=cache, use_cache=True).logits
        return logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))

    return _Adapter(_load(transformers.GPT2LMHeadModel, GPT2, config, random_weights), step)


def gpt2_inputs(batch: int, length: int, past: int) -> Tensors:
    config = transformers.GPT2Config()
    shape = batch, config.n_head, past, config.n_embd // config.n_head
    return torch.randint(50000, (batch, length)), *(torch.randn(shape) for _ in range(2 * config.n_layer))


def gpt2(random_weights: bool) -> Network:
    module, example = gpt2_module(random_weights), gpt2_inputs(2, 3, 5)
    dynamic = [{0: "batch", 1: "length"}, *({0: "batch", 2: "past"} for _ in example[1:])]
    cases = {"GPT-2, 1 token after 128": gpt2_inputs(1, 1, 128), "GPT-2, a prompt of 128": gpt2_inputs(1, 128, 0)}
    return Network(_export(module, example, dynamic), cases)
