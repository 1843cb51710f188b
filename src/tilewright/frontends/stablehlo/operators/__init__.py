"""Translators from StableHLO ops to the op library. Importing a module registers its own."""

from tilewright.frontends.stablehlo.call import TRANSLATORS
from tilewright.frontends.stablehlo.operators import control, linear, pointwise, regions, shapes

__all__ = ["TRANSLATORS", "control", "linear", "pointwise", "regions", "shapes"]
