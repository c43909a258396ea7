"""Collectives over ranks with unequal numbers of rows, for a draft's experts.

Each stands for a method of vLLM's communicator. They are built on all-reduce, since Gloo gathers
only tensors of one size.
"""

from typing import Any

from torch import Tensor


def all_gather(group: Any, input_: list[Tensor], dim: int, sizes: list[int]) -> list[Tensor]:
    gathered = []
    for own in input_:
        whole = own.new_zeros(*own.shape[:dim], sum(sizes), *own.shape[dim + 1 :])
        _own_part(group, whole, dim, sizes).copy_(own)
        gathered.append(group.all_reduce(whole))
    return gathered


def reduce_scatter(group: Any, input_: Tensor, dim: int, sizes: list[int]) -> Tensor:
    return _own_part(group, group.all_reduce(input_.clone()), dim, sizes)


def _own_part(group: Any, whole: Tensor, dim: int, sizes: list[int]) -> Tensor:
    rank = group.rank_in_group
    return whole.narrow(dim, sum(sizes[:rank]), sizes[rank])
