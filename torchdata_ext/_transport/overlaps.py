"""Tensors that show the same memory several times, as those made by ``expand`` and ``unfold`` do."""

import math

import torch


def without_repeats(tensor: torch.Tensor) -> tuple[torch.Tensor, list[int]] | None:
    """Return a smaller view that has all of the tensor's elements, or None if there is no such view.

    The strides that come with it make the tensor again from a contiguous copy of that view.
    """
    shape, strides = tensor.shape, tensor.stride()
    moving = [axis for axis in range(tensor.dim()) if shape[axis] > 1 and strides[axis]]
    # Axes that step through the same elements form a group, which becomes one axis of the view.
    groups: list[list[int]] = []
    reaches: list[int] = []  # from each group's first element to its last
    for axis in sorted(moving, key=strides.__getitem__):
        if not groups or strides[axis] > reaches[-1]:
            groups.append([])
            reaches.append(0)
        groups[-1].append(axis)
        reaches[-1] += (shape[axis] - 1) * strides[axis]
    steps = [math.gcd(*(strides[axis] for axis in group)) for group in groups]
    lengths = [reach // step + 1 for reach, step in zip(reaches, steps, strict=True)]
    if math.prod(lengths) >= tensor.numel():
        return None
    new_strides = [0] * tensor.dim()
    for number, group in enumerate(groups):
        for axis in group:
            new_strides[axis] = strides[axis] // steps[number] * math.prod(lengths[:number])
    return tensor.as_strided(lengths[::-1], steps[::-1]), new_strides
