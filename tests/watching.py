"""Records what torch is asked to do."""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

HOST_READS = {"numpy", "cpu", "item", "tolist", "__array__", "__bool__", "__int__", "__float__", "__index__"}
DATA_DEPENDENT = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Ops(TorchDispatchMode):
    """Each op, with the shapes of its tensors; and how many bytes each new tensor has."""

    def __init__(self):
        super().__init__()
        self.calls, self.allocated = [], []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        inputs, outputs = (
            [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)] for tree in ((args, kwargs), result)
        )
        self.calls.append((op, [tuple(tensor.shape) for tensor in inputs + outputs]))
        known = {tensor.untyped_storage().data_ptr() for tensor in inputs}
        self.allocated += [x.untyped_storage().nbytes() for x in outputs if x.untyped_storage().data_ptr() not in known]
        return result

    def copies(self):
        return [op for op, _ in self.calls if op.__name__.split(".")[0] in ("copy_", "_to_copy", "clone")]

    def data_dependent(self):
        return [op for op, _ in self.calls if DATA_DEPENDENT & set(op.tags) and op is not torch.ops.aten.index.Tensor]


class HostReads(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if getattr(function, "__name__", "") in HOST_READS:
            self.seen.append(function.__name__)
        return function(*args, **(kwargs or {}))
