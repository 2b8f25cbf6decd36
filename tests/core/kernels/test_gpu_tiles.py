"""The GPU driver's run-time tiling, against the CPU driver, which shares none of its loops."""

import random

import pytest
import torch

import precision_lab as lab
from precision_lab.core import kernels
from precision_lab.core.kernels.layout import Layout

CPU_DRIVER = kernels.drivers.driver_for
BLOCKS = [(1, 16), (1, 64), (1, 128), (1, 256), (32, 32), (16, 128), (128, 128), (129, 130), (3, 20), (1, 1)]
BLOCKS += [(2, 1), (32, 1), (48, 1), (128, 1), (200, 1), (-1, 1), (-1, 4), (1, -1), (70, -1), None]


@pytest.mark.parametrize("block", BLOCKS, ids=str)
def test_any_block_gives_the_cpus_bits(block, device, request, monkeypatch):
    if "numba" in request.node.name:
        pytest.skip("this is the reference")
    pick = random.Random(str(block))
    if (
        "triton" in request.node.name and BLOCKS.index(block) % 2
    ):  # the order that other versions of Triton take
        tiles, loops = kernels.drivers.load("gpu.tiles"), kernels.drivers.load("gpu.quantize")
        patch_axis, row_axis = tiles.ROW_AXIS, tiles.PATCH_AXIS
        monkeypatch.setattr(tiles, "ROW_AXIS", row_axis)
        for module in tiles, loops:
            monkeypatch.setattr(module, "PATCH_AXIS", patch_axis)
    shape = (9, 30) if block == (1, 1) else pick.choice([(140, 132), (131, 135), (260, 36), (20, 700)])
    x = (torch.randn(shape) * torch.randn(shape).mul(2).exp()).to(
        pick.choice([torch.float32, torch.bfloat16])
    )
    x[-1, -1], x[1, 2] = 1e4, pick.choice([1, 1, torch.nan])
    scale, rounding = pick.choice(["fp32", "e8m0_up"]), pick.choice(["nearest_even", "stochastic"])
    scheme = lab.Scheme(pick.choice(["e4m3", "e2m1"]), block, scale, rounding)
    seed = 1 if rounding == "stochastic" else None
    got = lab.quantize(x.to(device), scheme, seed)
    monkeypatch.setattr(kernels.drivers, "driver_for", CPU_DRIVER)
    expected = lab.quantize(x, scheme, seed)
    for name in "values", "elements", "scales":
        torch.testing.assert_close(
            getattr(got, name).cpu(), getattr(expected, name), rtol=0, atol=0, equal_nan=True
        )
    statistics = {name: value for name, value in vars(expected.stats).items() if name != "bias"}
    assert {name: getattr(got.stats, name) for name in statistics} == pytest.approx(
        statistics, rel=1e-5, abs=0
    )


@pytest.mark.parametrize("block", [(1, 32), (16, 16), (32, 1), (1, 3 << 30), (40, 3 << 30)], ids=str)
def test_offsets_pass_32_bits(block, device, request):
    """The last tile of a matrix too large to allocate ends at its last element, with its last scale."""
    if "numba" in request.node.name:
        pytest.skip("the CPU has no tiles")
    from find_tile_ends import tile_ends

    rows, columns = 40, 3 << 30
    tiles = kernels.drivers.load("gpu.tiles").tiling(Layout(rows, columns, columns, 1), block)
    ends = torch.zeros(2, dtype=torch.int64, device=device)
    tile_ends[(1,)](ends, tiles.programs - 1, tiles.programs - tiles.pieces, tiles.axes, tiles.shape)
    assert ends.tolist() == [rows * columns - 1, -(-rows // block[0]) * (columns // block[1]) - 1]
