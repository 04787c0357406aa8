"""The type of an array, without the signatures of NumPy's functions.

Arrays are annotated without a shape or a dtype. For such arguments mypy tries every overload in
NumPy's own stubs, which takes seven times as long and mostly infers Any.
"""

from typing import Any

_method: Any

class ndarray:
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _method
    __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __pow__ = _method
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = __rpow__ = _method
    __matmul__ = __and__ = __or__ = __xor__ = __lshift__ = __rshift__ = _method
    __neg__ = __abs__ = __invert__ = __buffer__ = _method
    __len__ = __iter__ = __getitem__ = __setitem__ = _method
    def __getattr__(self, name: str) -> Any: ...

def __getattr__(name: str) -> Any: ...
