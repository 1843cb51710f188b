"""Compiles stock models once, and compares them with ONNX Runtime at several sizes.

    python suites/onnx_models.py [--target T] [--folder DIR] [--voice FILE] [NAME ...]

The weights come from Hugging Face. Models that it has only for PyTorch are exported into the folder first.
"""

import argparse
import json
import sys
import tempfile
import time
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import onnxruntime
from huggingface_hub import hf_hub_download

import tilewright
from tilewright import deferral

RANDOM = np.random.default_rng(0)
KOKORO, SPEECH = "onnx-community/Kokoro-82M-v1.0-ONNX", "kokoro-speech"
PHONEMES = (
    "ɡˈʊd mˈɔɹnɪŋ.",  # noqa: RUF001
    "ðə kwˈɪk bɹˈWn fˈɑks ʤˈʌmps ˈOvəɹ ðə lˈAzi dˈɔɡ.",  # noqa: RUF001
    "ðə tɹˈAn lˈivz ɪn ðə mˈɔɹnɪŋ, ænd wi wɪl ɹˈiʧ ðə sˈɪTi bəfˈɔɹ ðə sˈʌn ɡˈOz dˈWn bəhˈInd ðə hˈɪlz.",  # noqa: RUF001
)


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def tokens(*shape, limit=100):
    return RANDOM.integers(1, limit, shape)


def reference(source, level=onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = level
    session = onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])
    return lambda inputs: session.run(None, {x.name: y for x, y in zip(session.get_inputs(), inputs, strict=True)})


def exported(path, build, example, names, dynamic):
    """`build(transformers)` gives the network, and the function of it and the inputs to export."""
    if path.exists():
        return path
    import torch
    import transformers

    class Wrapper(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.network, self.function = build(transformers)

        def forward(self, *inputs):
            return self.function(self.network, *inputs)

    shapes = tuple(dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in dynamic)
    arguments = tuple(map(torch.from_numpy, example))
    torch.onnx.export(Wrapper().eval(), arguments, path, input_names=names, dynamic_shapes=(shapes,), verbose=False)
    return path


def vit(folder):
    def build(transformers):
        network = transformers.AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224")
        return network, lambda network, pixels: network(pixels).logits

    path = exported(folder / "vit.onnx", build, [normal(2, 3, 224, 224)], ["pixels"], [[0]])
    return path, lambda _: ([normal(batch, 3, 224, 224)] for batch in (1, 3))


def whisper(folder):
    def build(transformers):
        network = transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
        return network, lambda network, mels, ids: network(mels, decoder_input_ids=ids, use_cache=False).logits

    example = [normal(2, 80, 3000), tokens(2, 5)]
    path = exported(folder / "whisper.onnx", build, example, ["mels", "ids"], [[0], [0, 1]])
    return path, lambda _: ([normal(batch, 80, 3000), tokens(batch, length)] for batch, length in [(1, 1), (2, 11)])


def decoder(folder):
    """DistilGPT2 reads a prompt, and then decodes from the cache that it returned."""

    def build(transformers):
        def step(network, ids, *past):
            cache = transformers.DynamicCache(zip(past[::2], past[1::2], strict=True))
            result = network(ids, past_key_values=cache, use_cache=True)
            return result.logits, *(x for layer in result.past_key_values.layers for x in (layer.keys, layer.values))

        return transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"), step

    def calls(last_outputs):
        yield [tokens(2, 7), *[normal(2, 12, 0, 64)] * 12]
        for _ in range(4):
            logits, *past = last_outputs()
            yield [logits[:, -1:].argmax(-1), *past]

    example, names = [tokens(2, 5), *(normal(2, 12, 3, 64) for _ in range(12))], [f"past{n}" for n in range(12)]
    return exported(folder / "decoder.onnx", build, example, ["ids", *names], [[0, 1], *[[0, 2]] * 12]), calls


def piper(_):
    path = hf_hub_download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
    no_noise = np.float32([0, 1, 0])
    return path, lambda _: ([tokens(1, length, limit=60), np.array([length]), no_noise] for length in (9, 23, 50))


def kokoro(folder):
    """Its vocoder reads the phases of a spectrum, some of which are rounding noise (see `check_speech`). So both get
    that spectrum as an input, and the pitch is compared too."""
    proto = onnx.load(hf_hub_download(KOKORO, "onnx/model.onnx"))
    readers = [node for node in proto.graph.node if node.op_type == "Conv" and "/noise_convs." in node.name]
    pitch = next(node for node in proto.graph.node if node.name.endswith("/F0_proj/Conv"))
    proto.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, [pitch.output[0], readers[0].input[0]]))
    stock = reference(proto.SerializeToString())
    del proto.graph.output[-1]
    for node in readers:
        node.input[0] = "spectrum"
    proto.graph.input.append(onnx.helper.make_tensor_value_info("spectrum", onnx.TensorProto.FLOAT, [1, 22, "frames"]))
    onnx.save(proto, folder / "kokoro.onnx")

    def calls(_):
        for length in 5, 13, 30:
            inputs = [tokens(1, length), normal(1, 256) / 10, np.float32([1])]
            yield [*inputs, stock(inputs)[-1]]

    return folder / "kokoro.onnx", calls


def sentences(_):
    for batch, length in (1, 7), (3, 32):
        mask = np.arange(length) < RANDOM.integers(2, length + 1, (batch, 1))
        yield [tokens(batch, length, limit=9999), mask.astype(np.int64), np.zeros((batch, length), np.int64)]


def fused_minilm(folder):
    """As ONNX Runtime's optimiser and its 4-bit quantiser leave it."""
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
    from onnxruntime.transformers.optimizer import optimize_model

    fused = optimize_model(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), "bert", opt_level=0)
    quantizer = MatMulNBitsQuantizer(fused.model, block_size=32)
    quantizer.process()
    onnx.save(quantizer.model.model, folder / "fused-minilm.onnx")
    return folder / "fused-minilm.onnx", sentences


# With the largest error to accept, as a share of the norm of ONNX Runtime's result.
MODELS = {
    "vit": (vit, 1e-4),
    "whisper": (whisper, 1e-4),
    "decoder": (decoder, 1e-4),
    "piper": (piper, 1e-3),
    "kokoro": (kokoro, 1e-3),
    "fused-minilm": (fused_minilm, 1e-4),
}


def error_of(found, wanted):
    return np.linalg.norm(found - wanted) / np.linalg.norm(wanted) if found.shape == wanted.shape else np.inf


def check(name, folder, target):
    prepare, limit = MODELS[name]
    path, calls = prepare(folder)
    expected, outputs, errors = reference(path), [], []
    with mock.patch.object(deferral, "import_model", wraps=deferral.import_model) as imports:
        started = time.perf_counter()
        model = tilewright.compile(path, target=target)
        print(f"{name}: {len(model.program.kernels)} kernels in {time.perf_counter() - started:.0f} s", flush=True)
        for inputs in calls(lambda: outputs):
            outputs[:] = model(*inputs)
            errors.append(max(map(error_of, outputs, expected(inputs))))
            print(f"  {list(inputs[0].shape)} -> {list(outputs[0].shape)}: error {errors[-1]:.1e}", flush=True)
    passes = all(error <= limit for error in errors) and imports.call_count == 1
    print(f"  {'passes' if passes else 'FAILS'}; compiles: {imports.call_count}", flush=True)
    return passes


class Listener:
    """Whisper-tiny."""

    def __init__(self):
        import transformers

        transformers.logging.set_verbosity_error()
        self.processor = transformers.AutoProcessor.from_pretrained("openai/whisper-tiny")
        self.network = transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")

    def _mels(self, waveform):
        from scipy.signal import resample_poly

        return self.processor(resample_poly(waveform[0], 2, 3), sampling_rate=16000, return_tensors="pt").input_features

    def decibels(self, first, second):
        """The mean difference of the log-mel spectra, which have a frame for 240 samples and a unit of 40 dB."""
        return 40 * float((self._mels(first) - self._mels(second))[..., : first.size // 240].abs().mean())

    def words(self, waveform):
        ids = self.network.generate(self._mels(waveform), language="en")
        return self.processor.batch_decode(ids, skip_special_tokens=True)[0].strip()


def phase_comparison(proto):
    """The node that asks whether a bin's imaginary part is positive."""
    return next(node for node in proto.graph.node if node.name.endswith("/generator/Greater"))


def with_exact_bins(proto):
    """The first and last bins of a real signal's spectrum have no imaginary part, not even by rounding."""
    comparison = phase_comparison(proto)
    is_complex = np.pad(np.ones((9, 1), np.float32), [(1, 1), (0, 0)])
    proto.graph.initializer.append(onnx.numpy_helper.from_array(is_complex, "is_complex"))
    proto.graph.node.append(onnx.helper.make_node("Mul", [comparison.input[0], "is_complex"], ["imaginary"]))
    comparison.input[0] = "imaginary"
    return proto


def repaired(proto):
    """The phase of a negative real number becomes pi, as it is in PyTorch."""
    phase_comparison(proto).op_type = "GreaterOrEqual"
    return proto


def check_speech(target, voice):
    """The stock Kokoro file, as a listener gets it. The lengths and the words must be those of ONNX Runtime."""
    path, listener = hf_hub_download(KOKORO, "onnx/model.onnx"), Listener()
    ids = json.loads(Path(hf_hub_download(KOKORO, "tokenizer.json")).read_bytes())["model"]["vocab"]
    styles = np.fromfile(voice or hf_hub_download(KOKORO, "voices/af_heart.bin"), np.float32).reshape(-1, 1, 256)
    calls = [[np.array([[0, *map(ids.get, text), 0]]), styles[len(text)], np.float32([1])] for text in PHONEMES]

    def by_onnxruntime(proto, *level):
        return [outputs[0] for outputs in map(reference(proto.SerializeToString(), *level), calls)]

    def by_tilewright(proto):
        model = tilewright.compile(proto, target=target)
        return [model(*inputs)[0] for inputs in calls]

    ours, theirs = by_tilewright(onnx.load(path)), by_onnxruntime(onnx.load(path))
    optimised = by_onnxruntime(onnx.load(path), onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL)
    pairs = {
        "ONNX Runtime, optimised and not": (optimised, theirs),
        "ours and ONNX Runtime's": (ours, theirs),
        "ours and ONNX Runtime's with exact bins": (ours, by_onnxruntime(with_exact_bins(onnx.load(path)))),
        "ours, repaired, and ONNX Runtime's": (by_tilewright(repaired(onnx.load(path))), theirs),
    }
    print(f"{SPEECH}: for each sentence, the waveform's error, the log-mel distance and the ratio of amplitudes")
    for name, pair in pairs.items():
        figures = ((error_of(x, y), listener.decibels(x, y), x.std() / y.std()) for x, y in zip(*pair, strict=True))
        print(f"  {name}:", " | ".join("{:.2f}, {:.1f} dB, {:.2f}".format(*x) for x in figures), flush=True)
    heard = [[(x.size, listener.words(x)) for x in waveforms] for waveforms in (ours, theirs)]
    print(*(f"  {x} against {y}" for x, y in zip(*heard, strict=True)), sep="\n")
    print(f"  {'passes' if heard[0] == heard[1] else 'FAILS'}", flush=True)
    return heard[0] == heard[1]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join([*MODELS, SPEECH]))
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--folder", type=Path, default=Path(tempfile.gettempdir(), "tilewright-onnx-models"))
    parser.add_argument("--voice", type=Path, help="a voice file of Kokoro's, in place of af_heart.bin from its page")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore")
    results = [
        check_speech(options.target, options.voice) if name == SPEECH else check(name, options.folder, options.target)
        for name in options.names or [*MODELS, SPEECH]
    ]
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
