"""Hash consing: equal nodes are one object, so comparing and hashing them costs nothing."""

import copyreg
import threading
from typing import Any
from weakref import WeakValueDictionary

_instances: WeakValueDictionary[tuple[Any, ...], Any] = WeakValueDictionary()
_lock = threading.Lock()


class Interned(type):
    """Metaclass of immutable nodes. Every field must be passed, by position. Unpickling interns them again."""

    def __init__(cls, *definition: Any) -> None:
        super().__init__(*definition)
        copyreg.pickle(cls, lambda node: (cls, node._fields))

    def __call__(cls, *fields: Any) -> Any:
        key = (cls, *fields)
        if (instance := _instances.get(key)) is not None:
            return instance
        instance = super().__call__(*fields)
        instance._fields = fields
        with _lock:
            return _instances.setdefault(key, instance)
