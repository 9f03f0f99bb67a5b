"""Gradients that are added up at places which the data picks."""

from __future__ import annotations

import math

from qrt.cker.nn.window import Window
from qrt.compiler.ir import assume
from qrt.compiler.ir.kernel import Kernel
from qrt.compiler.ir.tile import fill
from qrt.compiler.ir.values import F32, I32, Index, Pointer, next_power_of_two, offset_of, unravel
from qrt.compiler.memory.views import View


def max_pool_backward(window: Window, k: Kernel, images: View, diff: View, result: View) -> None:
    """`images` has a border of -inf, and `result` has room for that border too."""
    assume.contiguous(images, diff)
    assume.dense(result)
    batch, height, width, channels = diff.shape
    cells = math.prod(window.size)
    lanes = min(k.isa.lanes, next_power_of_two(channels + 1) // 2)

    def at_cell(view: View, corner: Pointer, cell: Index) -> Pointer:
        return corner + offset_of(unravel(cell, window.size), view.strides[1:3])

    def route(image: Index, y: Index, x: Index, channel: Index, count: int) -> None:
        corner = (image, y * window.stride[0], x * window.stride[1], channel)
        source, target = k.at(images, corner), k.at(result, corner)
        best = [k.constant(-math.inf, F32, lanes), k.constant(-1, I32, lanes)]
        for cell in k.range(0, cells, 1, best):
            value = at_cell(images, source, cell).load(lanes)
            is_larger, number = value > best[0], k.alike(cell)[0].astype(I32)
            best[:] = is_larger.select(value, best[0]), is_larger.select(number, best[1])
        gradient = k.at(diff, (image, y, x, channel)).load(lanes)
        for cell in k.range(0, cells):
            won, place = best[1].equals(k.alike(cell)[0].astype(I32)), at_cell(result, target, cell)
            place.store(place.load(lanes) + won.select(gradient, 0), count)

    whole = channels // lanes * lanes
    for (image,) in k.share(batch, cycles=diff.size / batch / lanes * cells * 4):
        fill(k, k.at(result, (image,)), result.size // batch, 0)
        for y in k.range(0, height):
            for x in k.range(0, width):
                for channel in k.range(0, whole, lanes):
                    route(image, y, x, channel, lanes)
                if whole < channels:
                    route(image, y, x, whole, channels - whole)
