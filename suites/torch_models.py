"""Runs whole models through `torch.compile(backend="tilewright")` in strict mode, and compares them with eager mode.

    python suites/torch_models.py [--device cuda] [--random-weights] [--small] [NAME ...]

A NAME may be a pattern, as in 'timm/*'. Each error is the norm of the difference over the norm of the reference.
"""

import argparse
import copy
import fnmatch
import functools
import sys
import time
import traceback
from collections.abc import Callable
from typing import Any
from unittest import mock

import timm
import torch
import transformers as hf
from torch import nn
from torch.nn import functional
from torch.utils._pytree import tree_leaves

from tilewright import api
from tilewright.torch_backend.backend import compile_module

_FLOAT32_ERROR = 1e-4
_BFLOAT16_RATIO = 1.5  # of our error to eager's, both against float32
_CURVE_ERROR = 1e-2
_TIMM_FAMILIES = """
    resnet18 regnety_002 efficientnet_b0 mobilenetv3_small_100 convnext_atto densenet121 ghostnet_100
    vit_tiny_patch16_224 swin_tiny_patch4_window7_224 mixer_s32_224
"""


class Settings(argparse.Namespace):
    device: str
    random_weights: bool
    small: bool


class MismatchError(Exception):
    pass


def strict(function: Callable[..., Any], freeze: bool = False, **settings: Any) -> Any:
    return torch.compile(function, backend=compile_module, options={"strict": True, "freeze": freeze}, **settings)


def error_of(found: Any, expected: Any) -> float:
    ours, theirs = (
        torch.cat([x.detach().double().flatten() for x in tree_leaves(tensors)]) for tensors in (found, expected)
    )
    return ((ours - theirs).norm() / theirs.norm()).item()


def within(error: float, limit: float) -> str:
    if not error <= limit:
        raise MismatchError(f"error {error:.1e} is over {limit:.1e}")
    return f"error {error:.1e}, limit {limit:.1e}"


def same_in_float32(function: Callable[..., Any], *calls: tuple[torch.Tensor, ...]) -> str:
    compiled = strict(function, fullgraph=True)
    with torch.no_grad():
        return within(max(error_of(compiled(*inputs), function(*inputs)) for inputs in calls), _FLOAT32_ERROR)


def stock(kind: Any, name: str, config: Any, settings: Settings) -> Any:
    model = kind(config) if settings.random_weights else kind.from_pretrained(name)
    return model.to(settings.device, torch.float32).eval()


def depth(layers: int, settings: Settings) -> int:
    return 2 if settings.small else layers


def tokens(settings: Settings, *shape: int) -> torch.Tensor:
    return torch.randint(1000, 30000, shape, device=settings.device)


def bert(settings: Settings) -> str:
    def padded(batch: int, length: int) -> tuple[torch.Tensor, ...]:
        mask = torch.ones(batch, length, dtype=torch.int64, device=settings.device)
        mask[0, length // 2 :] = 0
        return tokens(settings, batch, length), mask

    config = hf.BertConfig(num_hidden_layers=depth(12, settings))
    model = stock(hf.BertModel, "google-bert/bert-base-uncased", config, settings)
    return same_in_float32(lambda ids, mask: model(ids, mask).to_tuple(), padded(2, 16), padded(3, 37), padded(4, 9))


def gpt2(settings: Settings) -> str:
    model = stock(hf.GPT2LMHeadModel, "openai-community/gpt2", hf.GPT2Config(n_layer=depth(12, settings)), settings)
    return generates_the_same(model, settings)


def vit(settings: Settings) -> str:
    config = hf.ViTConfig(num_hidden_layers=depth(12, settings), num_labels=1000)
    model = stock(hf.ViTForImageClassification, "google/vit-base-patch16-224", config, settings)
    return same_in_float32(lambda x: model(x).logits, (torch.randn(2, 3, 224, 224, device=settings.device),))


def whisper(settings: Settings) -> str:
    layers = depth(4, settings)
    config = hf.WhisperConfig(
        encoder_layers=layers, decoder_layers=layers, encoder_attention_heads=6, decoder_attention_heads=6, d_model=384
    )
    model = stock(hf.WhisperForConditionalGeneration, "openai/whisper-tiny", config, settings)
    inputs = torch.randn(1, 80, 3000, device=settings.device), tokens(settings, 1, 7)
    return same_in_float32(lambda sound, ids: model(sound, decoder_input_ids=ids, use_cache=False).logits, inputs)


def _llama(layers: int, width: int, heads: int, shared_heads: int, hidden: int, words: int) -> Any:
    return hf.LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=width,
        num_attention_heads=heads,
        num_key_value_heads=shared_heads,
        intermediate_size=hidden,
        vocab_size=words,
        tie_word_embeddings=True,
    )


def smollm2(settings: Settings) -> str:
    config = _llama(depth(30, settings), 576, 9, 3, 1536, 49152)
    model = stock(hf.LlamaForCausalLM, "HuggingFaceTB/SmolLM2-135M-Instruct", config, settings)
    return generates_the_same(model, settings)


def generates_the_same(model: Any, settings: Settings) -> str:
    """The second prompt makes every length dynamic, so the third must compile nothing."""

    def logits(prompt: torch.Tensor, count: int) -> Any:
        options = {"do_sample": False, "return_dict_in_generate": True, "output_logits": True, "pad_token_id": 0}
        return model.generate(prompt, min_new_tokens=count, max_new_tokens=count, **options).logits

    calls = [(tokens(settings, 1, length), count) for length, count in [(9, 5), (14, 5), (23, 20)]]
    expected, found, compiles = [logits(*call) for call in calls], [], []
    model.forward = strict(model.forward, fullgraph=True)
    with mock.patch.object(api, "compile_graph", wraps=api.compile_graph) as compile_graph:
        for call in calls:
            found.append(logits(*call))
            compiles.append(compile_graph.call_count)
    if compiles[-1] > compiles[-2]:
        raise MismatchError(f"compiling does not stop: {compiles} programs after each prompt")
    return f"{within(error_of(found, expected), _FLOAT32_ERROR)}, {compiles[-1]} programs"


def _image_model(name: str, settings: Settings) -> nn.Module:
    """Weights that start at or near zero would hide their branches, and so would statistics of no data."""
    model = timm.create_model(name).to(settings.device)
    for parameter in model.parameters():
        if parameter.abs().max() < 1e-3:
            nn.init.uniform_(parameter, 0.1 if parameter.ndim == 1 else -0.3, 0.3)
    torch.optim.swa_utils.update_bn([torch.randn(4, 3, 224, 224)], model, settings.device)
    return model.eval()


def timm_family(name: str, settings: Settings) -> str:
    return same_in_float32(_image_model(name, settings), (torch.randn(2, 3, 224, 224, device=settings.device),))


def as_good_in_bfloat16(model: nn.Module, run: Callable[..., Any], *inputs: torch.Tensor, freeze: bool = True) -> str:
    """Compares the gradients of a model that is in training, and otherwise the result."""

    def observe(dtype: torch.dtype, wrap: Callable[[Any], Any]) -> Any:
        twin = copy.deepcopy(model).to(dtype)
        with torch.set_grad_enabled(model.training):
            result = wrap(lambda *x: run(twin, *x))(*(x.to(dtype) if x.is_floating_point() else x for x in inputs))
        return torch.autograd.grad(result, list(twin.parameters())) if model.training else result

    model.bfloat16()
    expected, eager = (observe(dtype, lambda function: function) for dtype in (torch.float32, torch.bfloat16))
    found = observe(torch.bfloat16, functools.partial(strict, freeze=freeze, fullgraph=True))
    return within(error_of(found, expected), _BFLOAT16_RATIO * error_of(eager, expected))


def images_in_bfloat16(name: str, training: bool, settings: Settings) -> str:
    def run(model: nn.Module, images: torch.Tensor) -> torch.Tensor:
        return functional.cross_entropy(model(images).float(), labels) if training else model(images)

    batch, side = (4, 64) if settings.small else (16, 224)
    images = torch.randn(batch, 3, side, side).to(settings.device, torch.bfloat16, memory_format=torch.channels_last)
    labels = torch.arange(batch, device=settings.device)
    model = _image_model(name, settings).to(memory_format=torch.channels_last).train(training)
    return as_good_in_bfloat16(model, run, images)


def bert_in_bfloat16(settings: Settings) -> str:
    model = hf.BertModel(hf.BertConfig(num_hidden_layers=depth(12, settings))).to(settings.device).eval()
    return as_good_in_bfloat16(model, lambda model, ids: model(ids).last_hidden_state, tokens(settings, 2, 128))


def _gpt2_without_dropout(settings: Settings, **sizes: int) -> nn.Module:
    config = hf.GPT2Config(resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, use_cache=False, **sizes)
    return hf.GPT2LMHeadModel(config).to(settings.device).train()


def _next_token_loss(model: nn.Module, ids: torch.Tensor) -> torch.Tensor:
    return functional.cross_entropy(model(ids).logits.flatten(0, 1).float(), ids.roll(-1, 1).flatten())


def gpt2_training_in_bfloat16(settings: Settings) -> str:
    model = _gpt2_without_dropout(settings, n_layer=depth(12, settings))
    ids = tokens(settings, 2, 16 if settings.small else 256)
    return as_good_in_bfloat16(model, _next_token_loss, ids)


def decoding_in_bfloat16(settings: Settings) -> str:
    """Steps that each write one position of a cache of fixed length, which later steps read."""

    def observe(dtype: torch.dtype, wrap: Callable[[Any], Any]) -> Any:
        twin = copy.deepcopy(model).to(dtype)
        cache = hf.StaticCache(config, max_cache_len=512)
        twin(ids[:, :20], past_key_values=cache)
        step = wrap(lambda token: twin(token, past_key_values=cache).logits)
        return [step(token) for token in ids[:, 20:].clone().split(1, 1)]

    config, ids = _llama(depth(30, settings), 576, 9, 3, 1536, 49152), tokens(settings, 1, 24)
    model = hf.LlamaForCausalLM(config).to(settings.device, torch.bfloat16).eval()
    with torch.no_grad():
        expected, eager = (observe(dtype, lambda function: function) for dtype in (torch.float32, torch.bfloat16))
        found = observe(torch.bfloat16, functools.partial(strict, fullgraph=True))
    return within(error_of(found, expected), _BFLOAT16_RATIO * error_of(eager, expected))


def follows_the_curve(model: nn.Module, loss_of: Callable[..., Any], optimizer_of: Any, batches: list[Any]) -> str:
    def curve(wrap: Callable[[Any], Any]) -> torch.Tensor:
        twin, losses = copy.deepcopy(model), []
        optimizer = optimizer_of(twin.parameters())
        loss, step = wrap(lambda *batch: loss_of(twin, *batch)), wrap(optimizer.step)
        for number in range(50):
            optimizer.zero_grad()
            losses.append(loss(*batches[number % len(batches)]))
            losses[-1].backward()
            step()
        return torch.stack(losses)

    expected, found = curve(lambda function: function), curve(strict)
    if not expected[-1] < 0.8 * expected[0]:
        raise MismatchError("the model learns too little to show anything")
    return f"{within(error_of(found, expected), _CURVE_ERROR)}, loss {found[0]:.3f} to {found[-1]:.3f}"


def resnet_curve(settings: Settings) -> str:
    model = timm.create_model("resnet10t", num_classes=10).to(settings.device)
    batches = [(torch.randn(16, 3, 48, 48), torch.randint(10, (16,))) for _ in range(5)]
    return follows_the_curve(
        model,
        lambda model, images, labels: functional.cross_entropy(model(images), labels),
        functools.partial(torch.optim.SGD, lr=0.002, momentum=0.9),
        [[x.to(settings.device) for x in batch] for batch in batches],
    )


def gpt2_curve(settings: Settings) -> str:
    return follows_the_curve(
        _gpt2_without_dropout(settings, n_layer=2, n_embd=64, n_head=2, vocab_size=256),
        _next_token_loss,
        functools.partial(torch.optim.AdamW, lr=3e-3),
        [[torch.randint(256, (4, 32), device=settings.device)] for _ in range(5)],
    )


CASES: dict[str, Callable[[Settings], str]] = {
    **{f"stock/{case.__name__}": case for case in (bert, gpt2, vit, whisper, smollm2)},
    **{f"timm/{name}": functools.partial(timm_family, name) for name in _TIMM_FAMILIES.split()},
    "bf16/resnet50": functools.partial(images_in_bfloat16, "resnet50", False),
    "bf16/convnext": functools.partial(images_in_bfloat16, "convnext_tiny", False),
    "bf16/bert": bert_in_bfloat16,
    "bf16/decoding": decoding_in_bfloat16,
    "bf16/resnet50-training": functools.partial(images_in_bfloat16, "resnet50", True),
    "bf16/regnety-training": functools.partial(images_in_bfloat16, "regnety_008", True),
    "bf16/gpt2-training": gpt2_training_in_bfloat16,
    "curve/resnet": resnet_curve,
    "curve/gpt2": gpt2_curve,
}


def passes(name: str, settings: Settings) -> bool:
    torch.compiler.reset()
    torch.manual_seed(0)
    started = time.perf_counter()
    try:
        print(f"ok    {name}: {CASES[name](settings)}, {time.perf_counter() - started:.0f} s", flush=True)
    except Exception:
        print(f"FAIL  {name}\n{traceback.format_exc(limit=-6)[-2500:]}", flush=True)
        return False
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=["*"], metavar="NAME", help=f"any of {', '.join(CASES)}")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--random-weights", action="store_true", help="build the stock models without a download")
    parser.add_argument("--small", action="store_true", help="two layers where the weights are random, small batches")
    settings = parser.parse_args(namespace=Settings())
    names = [name for name in CASES if any(fnmatch.fnmatch(name, pattern) for pattern in settings.names)]
    if not names:
        parser.error("no case has such a name")
    torch.backends.cudnn.allow_tf32 = False
    hf.logging.set_verbosity_error()
    count = sum(passes(name, settings) for name in names)
    print(f"{count} of {len(names)} pass")
    sys.exit(count < len(names))


if __name__ == "__main__":
    main()
