"""The kernels of a dispatch under a config. There are several where some workgroups must wait for others."""

from typing import NamedTuple

from tilewright.config.chain import ChainSchedule
from tilewright.config.contraction import ContractionSchedule
from tilewright.config.cpu_chain import CpuChainSchedule
from tilewright.config.legality import contraction_problem
from tilewright.config.lockstep_chain import LockstepChainSchedule
from tilewright.config.lowering import LoweringConfig
from tilewright.config.selection import select_for_share, select_variants
from tilewright.config.sweep import SweepSchedule
from tilewright.config.sweep_choice import with_usual_threads
from tilewright.dispatch.ir import Bundle, Dispatch
from tilewright.dispatch.jamming import unroll_and_jam
from tilewright.dispatch.splitting import can_split, cut_loop, peel_borders, split_chain, split_reduction, split_sweep
from tilewright.errors import Error
from tilewright.targets import Target


class BundleSchedule(NamedTuple):
    config: LoweringConfig  # of the first member
    members: tuple[SweepSchedule, ...]


class IllegalConfigError(Error):
    def __init__(self, config: LoweringConfig, target: Target, problem: str) -> None:
        super().__init__(f"{config} cannot be used on {target.name}: {problem}")
        self.problem = problem


Schedule = BundleSchedule | ChainSchedule | ContractionSchedule | SweepSchedule


def schedules_of(dispatch: Dispatch, target: Target, config: LoweringConfig) -> list[Schedule]:
    if isinstance(dispatch, Bundle):
        members = (SweepSchedule(x, target, select_variants(x, target, "off")[0].config) for x in dispatch.members)
        return [BundleSchedule(config, tuple(map(with_usual_threads, members)))]
    contraction = dispatch.contraction
    if config.head and contraction:
        halves = zip(cut_loop(dispatch, contraction.rows[0], config.head), ("off", "auto"), strict=True)
        return [
            x
            for half, split in halves
            for x in schedules_of(half, target, select_variants(half, target, split)[0].config)
        ]
    if config.splits == 1 or dispatch.split:
        return [_checked(dispatch, target, config)]
    if dispatch.chain:
        partial, *combiners = split_chain(dispatch, config.splits)
        others = (_checked(x, target, select_variants(x, target, "off")[0].config) for x in combiners)
        return [_checked(partial, target, config), *others]

    if not can_split(dispatch):
        raise IllegalConfigError(config, target, "only reductions whose totals no column needs can be split")
    if contraction:
        parts = peel_borders(contraction, config.patch)
        configs = [config, *(select_for_share(dispatch.with_reduction(border), target) for border in parts[1:])]
        *partials, combining = split_reduction(dispatch, list(zip(parts, (x.splits for x in configs), strict=True)))
    else:
        configs, (*partials, combining) = [config], split_sweep(dispatch, config.splits)
    configs.append(select_variants(combining, target, "off")[0].config)
    return [_checked(part, target, x) for part, x in zip((*partials, combining), configs, strict=True)]


def _checked(dispatch: Dispatch, target: Target, config: LoweringConfig) -> Schedule:
    schedule: Schedule
    if dispatch.contraction:
        problem = contraction_problem(schedule := ContractionSchedule(dispatch, target, config))
    elif dispatch.chain:
        kind = CpuChainSchedule if target.is_cpu else ChainSchedule if target.copy_engine else LockstepChainSchedule
        problem = (schedule := kind(dispatch, target, config)).problem()
    else:
        problem = (
            schedule := SweepSchedule(unroll_and_jam(dispatch, config.jam, config.jam_height), target, config)
        ).problem()
    if problem:
        raise IllegalConfigError(config, target, problem)
    return schedule
