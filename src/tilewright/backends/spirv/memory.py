"""Buffers as SPIR-V sees them: arrays of one type, which no pointer can reinterpret.

So a buffer is an array of *grains*, vectors of unsigned words that are as long as the kernel's narrowest access to it.
A wider access takes several grains. One narrower than a word shifts its part out, or puts it in atomically, since
another lane may own the rest.
"""

import functools
import operator

from tilewright.backends.spirv.function import Function, Pointer, Term, integer_type
from tilewright.backends.spirv.numbers import from_bits, to_bits
from tilewright.backends.spirv.words import Op, Scope, Storage
from tilewright.buffers import Buffer
from tilewright.dtypes import DType

_RELAXED = 0


class Memory:
    """Offsets count elements, and are multiples of the width of their access."""

    def __init__(self, function: Function, buffer: Buffer, least_width: int, binding: int | None) -> None:
        self.function, self.dtype, module = function, buffer.dtype, function.module
        self.word = integer_type(max(4, buffer.dtype.bytes))
        self.per_word = self.word.bytes // buffer.dtype.bytes
        self.per_grain = max(least_width, self.per_word)
        self.words = self.per_grain // self.per_word
        grain = module.number_type(self.word, self.words)
        if binding is None:
            self.storage, self.scope, self.path = Storage.WORKGROUP, Scope.WORKGROUP, []
            self.base = module.workgroup_array(grain, -(-buffer.size.offset // self.per_grain))
        else:
            self.storage, self.scope, self.path = Storage.STORAGE_BUFFER, Scope.DEVICE, [self._word(0)]
            self.base = module.storage_array(binding, grain, self.words * self.word.bytes)

    def _word(self, value: int) -> Term:
        return self.function.constant(DType.UINT32, value)

    def _grains(self, offset: Term, width: int) -> list[Pointer]:
        first = offset.resized(DType.UINT32) >> self.per_grain.bit_length() - 1
        return [
            self.function.element(self.storage, self.base, self.word, self.words, *self.path, first + n if n else first)
            for n in range(-(-width // self.per_grain))
        ]

    def _shift(self, offset: Term) -> Term:
        return (offset.resized(DType.UINT32) & self.per_word - 1) * (8 * self.dtype.bytes)

    def _unpack(self, words: list[Term], width: int) -> list[Term]:
        places = (divmod(n, self.per_word) for n in range(width))
        parts = (words[word] >> 8 * self.dtype.bytes * part if part else words[word] for word, part in places)
        return [from_bits(part, self.dtype) for part in parts]

    def _pack(self, elements: list[Term]) -> Term:
        bits = (to_bits(x, self.dtype) for x in elements)
        return functools.reduce(operator.or_, (x << 8 * self.dtype.bytes * n if n else x for n, x in enumerate(bits)))

    def load(self, offset: Term, width: int, is_wanted: Term | None = None) -> list[Term]:
        """A load that is not wanted reads the first element, which every allocation has, and so needs no branch."""
        offset = is_wanted.select(offset, 0) if is_wanted else offset
        words = [word for grain in self._grains(offset, width) for word in grain.load()]
        words = [is_wanted.select(word, 0) for word in words] if is_wanted else words
        return self._unpack([words[0] >> self._shift(offset)] if width < self.per_word else words, width)

    def store(self, offset: Term, elements: list[Term]) -> None:
        grains = self._grains(offset, len(elements))
        words = [self._pack(elements[n : n + self.per_word]) for n in range(0, len(elements), self.per_word)]
        if len(elements) < self.per_word:
            own = self._word((1 << 8 * self.dtype.bytes * len(elements)) - 1) << self._shift(offset)
            self._atomic(Op.ATOMIC_AND, grains[0], ~own)
            self._atomic(Op.ATOMIC_OR, grains[0], words[0] << self._shift(offset))
            return
        for number, grain in enumerate(grains):
            grain.store(*words[number * self.words : (number + 1) * self.words])

    def _atomic(self, opcode: Op, place: Pointer, operand: Term) -> None:
        order = self._word(self.scope).number, self._word(_RELAXED).number
        self.function.effect(opcode, self.word, place.number, *order, operand.number)
