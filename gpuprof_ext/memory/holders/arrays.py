"""What torch, CuPy and JAX objects keep on a GPU, found without running any of the user's code.

Everything is read through the libraries' own base classes, so a subclass's overrides and hooks stay unused.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

DEVICE_TYPE = "cuda"
_SPARSE_PARTS = {
    "torch.sparse_coo": ("_indices", "_values"),
    "torch.sparse_csr": ("crow_indices", "col_indices", "values"),
    "torch.sparse_bsr": ("crow_indices", "col_indices", "values"),
    "torch.sparse_csc": ("ccol_indices", "row_indices", "values"),
    "torch.sparse_bsc": ("ccol_indices", "row_indices", "values"),
}


class Block(NamedTuple):
    """One allocation."""

    device: int
    address: int
    size: int


class Contents(NamedTuple):
    """What an object keeps alive that the garbage collector cannot see."""

    blocks: tuple[Block, ...] = ()
    used: int = 0  # the bytes of those blocks that the object can show: fewer for a view
    objects: tuple[Any, ...] = ()
    gradient: Any = None
    graph: tuple[Any, ...] = ()


Reader = Callable[[Any], Contents]


class Readers:
    """For the libraries that the user has imported."""

    def __init__(self, closing: ExitStack) -> None:
        self.graphs_are_closed = False
        self._saved_names: dict[type, list[str]] = {}
        self._bases: list[tuple[type, Reader]] = []
        if torch := sys.modules.get("torch"):
            self._tensor_base = torch.Tensor.__base__
            self._bases += [
                (torch.Tensor, self._tensor),
                (torch.UntypedStorage, self._storage),
                (torch._C._FunctionBase, self._node),
            ]
            closing.enter_context(torch._C.DisableTorchFunction())
            closing.enter_context(torch._C._DisableTorchDispatch())
        if cupy := sys.modules.get("cupy"):
            self._bases += [(cupy.ndarray, _cupy_array), (cupy.cuda.MemoryPointer, _cupy_pointer)]
        if jax := sys.modules.get("jax._src.array"):
            self._bases.append((jax.ArrayImpl, _jax_array))

    def for_class(self, cls: type) -> Reader | None:
        for base, reader in self._bases:
            if type.__subclasscheck__(base, cls):
                return reader
        # Autograd's built-in nodes share no base class.
        is_node = type(cls) is type and {"next_functions", "_register_hook_dict"} <= vars(cls).keys()
        return self._node if is_node else None

    def _tensor(self, tensor: Any) -> Contents:
        base = self._tensor_base
        parts = tuple(
            getattr(base, part)(tensor) for part in _SPARSE_PARTS.get(str(base.layout.__get__(tensor)), ())
        )
        blocks: tuple[Block, ...] = ()
        # A tensor that only wraps others has no storage; the collector sees those.
        with suppress(RuntimeError):
            blocks = () if parts else self._storage(base.untyped_storage(tensor)).blocks
        has_gradient = base.is_leaf.__get__(tensor) or base.retains_grad.__get__(tensor)
        node = None
        with suppress(RuntimeError):  # a view that was changed in place refuses
            node = base.grad_fn.__get__(tensor)
        return Contents(
            blocks,
            base.numel(tensor) * base.element_size(tensor),
            (*parts, base._base.__get__(tensor)),
            base.grad.__get__(tensor) if has_gradient else None,
            (node,),
        )

    def _storage(self, storage: Any) -> Contents:
        base = sys.modules["torch"]._C.StorageBase
        device, size = base.device.__get__(storage), base.nbytes(storage)
        if device.type != DEVICE_TYPE or not size or not (address := base.data_ptr(storage)):
            return Contents()
        return Contents((Block(device.index or 0, address, size),), size)

    def _node(self, node: Any) -> Contents:
        cls = type(node)
        if issubclass(cls, custom := sys.modules["torch"]._C._FunctionBase):
            cls = custom
        if cls not in self._saved_names:
            self._saved_names[cls] = [name for name in vars(cls) if name.startswith("_raw_saved_")]
        held = [following for following, _ in vars(cls)["next_functions"].__get__(node)]
        if "variable" in vars(cls):
            held.append(node.variable)
        for name in self._saved_names[cls]:
            with suppress(RuntimeError):  # backward() has freed them
                saved = vars(cls)[name].__get__(node)
                held += self._packed(saved if isinstance(saved, tuple) else (saved,))
        return Contents(graph=tuple(held))

    def _packed(self, saved: tuple[Any, ...]) -> Iterator[Any]:
        """Never unpacked, which would run the user's hooks and recompute checkpoints."""
        for item in saved:
            if hasattr(type(item), "data"):
                yield item.data
            elif item is not None:
                self.graphs_are_closed = True


def _cupy_array(array: Any) -> Contents:
    base = sys.modules["cupy"].ndarray
    return _cupy_pointer(base.data.__get__(array))._replace(used=base.nbytes.__get__(array))


def _cupy_pointer(pointer: Any) -> Contents:
    memory = pointer.mem
    return Contents((Block(memory.device_id, memory.ptr, memory.size),) if memory.size else (), memory.size)


def _jax_array(array: Any) -> Contents:
    blocks = [
        Block(device.local_hardware_id, shard.unsafe_buffer_pointer(), shard.on_device_size_in_bytes())
        for shard in (() if array.is_deleted() else array._arrays)
        for device in shard.devices()
        if device.platform == "gpu" and "host" not in (shard.sharding.memory_kind or "")
    ]
    return Contents(tuple(blocks), sum(block.size for block in blocks))
