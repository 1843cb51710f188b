"""Convolutions and matrix products on the GPU, from files of MIOpen driver lines."""

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

import tilewright
from benchmarks.tables import machine, markdown, microseconds, row, summary
from tilewright.frontends.miopen.lines import read_commands_file
from tilewright.frontends.miopen.problems import Convolution, Direction, MatrixProduct, Problem
from tilewright.measurement.inputs import random_inputs
from tilewright.measurement.peers import Peer, torch_peers
from tilewright.measurement.timing import floor_seconds, time_model
from tilewright.measurement.verification import verify_problem
from tilewright.sources import read_source

_SPLITS = "auto", "off", "high-parallelism", "low-parallelism"
_DIRECTIONS = {Direction.FORWARD: "forward", Direction.INPUT: "input gradient", Direction.WEIGHT: "weight gradient"}


class Times(NamedTuple):
    problem: Problem
    floor: float
    ours: list[float]  # under each setting of `split`
    peers: dict[str, float]

    @property
    def speedup(self) -> float:
        return min(self.peers.values()) / self.ours[0]


def measure(line: str, splits: Sequence[str] = ("auto",), with_inductor: bool = False) -> Times:
    problem = read_source(line)
    models = [tilewright.compile(line, target="cuda", split=split) for split in splits]
    inputs = random_inputs(models[0].inputs)
    for model in models:
        verify_problem(problem, inputs, outputs := model(*inputs))
    peers = torch_peers(problem, "cuda") | ({"inductor": _inductor(problem)} if with_inductor else {})
    floor = floor_seconds(models[0], problem.operations, sum(x.nbytes for x in (*inputs, *outputs)), problem.dtype)
    seconds = time_model(models[0], inputs, [*models[1:], *peers.values()])
    torch.cuda.empty_cache()
    return Times(problem, floor, seconds[: len(models)], dict(zip(peers, seconds[len(models) :], strict=True)))


def _inductor(problem: MatrixProduct) -> Peer:
    if problem.alpha != 1 or problem.beta:
        raise tilewright.Error("only plain products are compared with Inductor")
    left, right = (operand.to_logical for operand in problem.inputs.values())
    torch.compiler.reset()
    return torch.compile(
        lambda a, b: a.permute(left) @ b.permute(right),
        mode="max-autotune-no-cudagraphs",
        dynamic=False,
        fullgraph=True,
    )


def _name(problem: Problem) -> str:
    if not isinstance(problem, Convolution):
        return f"{problem.rows}x{problem.columns}x{problem.depth}"
    size, taps, stride = (
        "x".join(str(getattr(x, field)) for x in problem.axes) for field in ("size", "taps", "stride")
    )
    channels = f"n{problem.batch} c{problem.input_channels} {size} k{problem.output_channels}"
    return f"{channels} {taps} s{stride} g{problem.groups} F{problem.directions.value}"


def products_table(path: Path) -> str:
    rows, speedups = [], []
    for line in read_commands_file(path):
        times = measure(line.text, with_inductor=True)
        speedups.append(times.speedup)
        seconds = times.floor, *times.ours, *times.peers.values()
        rows.append(row(_name(times.problem), *map(microseconds, seconds), f"{times.speedup:.2f}x"))
    header = "M x N x K", "Floor", "Tilewright", "cuBLAS", "Inductor max-autotune", "Speed-up"
    return f"{markdown(header, rows)}\n\n{summary(speedups)} {machine('cuda')}"


def splits_table(path: Path) -> str:
    rows, speedups, regrets = [], [], []
    for line in read_commands_file(path):
        times = measure(line.text, _SPLITS)
        speedups.append(times.speedup)
        regrets.append(times.ours[0] / min(times.ours) - 1)
        seconds = times.floor, *times.ours, min(times.peers.values())
        rows.append(row(_name(times.problem), *map(microseconds, seconds), f"{times.speedup:.2f}x"))
    header = "Shape", "Floor", *(f"`{split}`" for split in _SPLITS), "cuDNN or cuBLAS", "Speed-up of `auto`"
    regret = f"`auto` is at most {max(regrets):.1%} slower than the best setting."
    return f"{markdown(header, rows)}\n\n{summary(speedups)} {regret} {machine('cuda')}"


def survey_table(path: Path, every: int) -> str:
    results = []
    for line in read_commands_file(path)[::every]:
        results.append(times := measure(line.text))
        row(_name(times.problem), *map(microseconds, (*times.ours, min(times.peers.values()))), f"{times.speedup:.2f}x")
    rows = []
    for direction, name in _DIRECTIONS.items():
        if speedups := [times.speedup for times in results if getattr(times.problem, "directions", None) == direction]:
            figures = statistics.geometric_mean(speedups), min(speedups), max(speedups)
            rows.append([name, str(len(speedups)), *(f"{figure:.2f}x" for figure in figures)])
    header = "Direction", "Shapes", "Geometric mean", "Least", "Most"
    return f"{markdown(header, rows)}\n\n{summary([times.speedup for times in results])} {machine('cuda')}"
