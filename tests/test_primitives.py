"""The host twins of the primitives, against PyTorch and against the hardware."""

import math
import struct

import pytest
import torch
from torch.nn.functional import pad

from sepconv.request import Operands
from sepconv.runtime.source import instantiation
from sepconv.tensor_map import MAP_BYTES, TensorMap
from sepconv.verify.check import backend_of

EDGES = [0.0, -0.0, math.inf, -math.inf, math.nan, 65504, 65519.9, 65520, 3.4e38, 1e-40]
TIES = [1 + 2.0**-11, 1 + 3 * 2.0**-11, 1 + 2.0**-8, 1 + 3 * 2.0**-8, 2.0**-25, 3 * 2.0**-25]
THREADS = 2**16
OPERANDS = {"TensorFloat": torch.float32, "Half": torch.float16, "BFloat16": torch.bfloat16}
GROUP_PRODUCTS = [(operand, columns) for operand in OPERANDS for columns in (16, 32, 64)]

# A bulk copy's source. Its map leaves out the last two columns, so a row ends within a vector.
SOURCE_SHAPE, MAPPED_COLUMNS = (2, 2, 5, 24), 22
# Innermost axis first, which counts vectors. The first box overhangs every side, the last misses.
CORNERS = [(-1, -1, -1, -1), (0, 0, 0, 0), (1, 2, 1, 0), (0, -6, 0, 1), (2, 4, -2, 1), (0, 5, 0, 0)]
BULK_COPIES = [
    (dtype, swizzles) for dtype in (torch.int16, torch.int32) for swizzles in (False, True)
]
TF32_ROUNDINGS = {
    0x3F800FFF: 0x3F800000,
    0x3F801000: 0x3F800000,  # a tie, down to even
    0x3F801001: 0x3F802000,
    0x3F803000: 0x3F804000,  # a tie, up to even
    0x3FFFF000: 0x40000000,  # into the next exponent
    0x00001000: 0x00000000,  # subnormal ties
    0x00003000: 0x00004000,
    0x7F7FEFFF: 0x7F7FE000,
    0x7F7FFFFF: 0x7F800000,  # overflow
    0x7F800000: 0x7F800000,
    0x7F800001: 0x7FC00000,  # a NaN that truncation would make Inf
    0x7FC00000: 0x7FC00000,
    0x7FFFFFFF: 0x7FC00000,  # a NaN that a carry would make zero
}

needs_hopper = pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0),
    reason="needs sm_90",
)


@pytest.fixture
def probe(run_test_kernel):
    def run(primitive, words, operand="Half", has_tf32=True):
        constants = {"kPrimitive": primitive, "Operand": operand, "kHasTf32": has_tf32}
        words = words.view(torch.float32)
        blocks = words.numel() // 128
        output = torch.empty_like(words)
        return run_test_kernel("probe", constants, words, output, blocks, 32, 1024).cpu()

    return run


@pytest.fixture
def numbers():
    words = torch.randn(THREADS, 4) * torch.logspace(-9, 6, THREADS)[:, None]
    special = torch.tensor(EDGES + TIES)
    words[: 2 * len(special), :2] = torch.cat([special, -special])[:, None]
    words.view(torch.int32)[:, 2] = torch.arange(THREADS)  # every float16
    return words


@pytest.fixture
def pairs(numbers):
    """The third word has every 16-bit value in each half."""
    halves = numbers.view(torch.int16)
    halves[:, 5] = halves[:, 4].flip(0)
    return numbers


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def conversions(output):
    return (
        output.view(torch.float16)[:, 0:2],
        output.view(torch.bfloat16)[:, 2:4],
        output[:, 2],
        output[:, 3],
    )


def rectified(output):
    return output.view(torch.float16)[:, :4], output.view(torch.bfloat16)[:, 4:]


def has_tensor_cores():
    return torch.cuda.get_device_capability() >= (8, 0)


def test_twin_conversions_match_pytorch(probe, numbers):
    halves, bfloats, widened, tf32 = conversions(probe("kConvert", numbers))
    assert_same(halves, numbers[:, :2].half())
    assert_same(bfloats, numbers[:, :2].bfloat16())
    assert_same(widened, numbers.view(torch.float16)[:, 4].float())
    assert tf32[len(EDGES) :][:2].tolist() == [1, 1 + 2.0**-9]  # ties go to even


@pytest.mark.gpu
def test_conversions_match_the_hardware(probe, numbers):
    if torch.cuda.get_device_capability() < (9, 0):  # there, a TF32 tie goes away from zero
        bits = numbers.view(torch.int32)[:, 0]
        bits += bits & 0x1FFF == 0x1000
    twin, hardware = (
        probe("kConvert", words, has_tf32=has_tensor_cores()) for words in (numbers, numbers.cuda())
    )
    assert_same(conversions(twin), conversions(hardware))


def test_twin_clamps_and_curves_match_pytorch(probe, numbers):
    x = numbers[:, 0]
    saturated = x.nan_to_num(0).clamp(0, 1)
    clamped = torch.stack([x.clamp(min=1), x.clamp(max=6), saturated, saturated], 1)
    assert_same(probe("kClamp", numbers), clamped)
    curves = torch.stack([x.sigmoid(), x.erf()] * 2, 1)
    torch.testing.assert_close(
        probe("kCurves", numbers), curves, rtol=0, atol=4 * 2.0**-24, equal_nan=True
    )


def test_twin_rectifiers_match_pytorch(probe, pairs):
    for output in rectified(probe("kRectify", pairs)):
        assert_same(output[:, :2], pairs[:, :2].relu().to(output.dtype))
        assert_same(output[:, 2:], pairs.view(output.dtype)[:, 4:6].clamp(max=6))


@pytest.mark.gpu
def test_rectifiers_match_the_hardware(probe, pairs):
    if not has_tensor_cores():
        pytest.skip("needs sm_80")
    assert_same(rectified(probe("kRectify", pairs)), rectified(probe("kRectify", pairs.cuda())))


def test_twin_copy_groups_match_pytorch(probe):
    words, lane = torch.randn(32, 4), torch.arange(32)
    copied = torch.stack([*words.T[[2, 3, 1]], words[lane ^ 1, lane % 4]], 1)
    wanted = lane[:, None] % torch.tensor([5, 5, 7, 3]) != 0
    assert_same(probe("kCopyGroups", words), copied * wanted)


def test_twin_transposed_load_matches_pytorch(probe):
    rows = torch.arange(256, dtype=torch.int16).view(32, 8)
    transposed = rows[torch.arange(32) ^ 5].view(4, 8, 8).mT
    by_lane = transposed.reshape(4, 32, 2).transpose(0, 1).flatten(1)
    assert_same(probe("kLoadTransposed", rows).view(torch.int16), by_lane)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "primitive",
    ["kClamp", "kMemory", "kShortCopies", "kCopyGroups", "kLoadMatrices", "kLoadTransposed"],
)
def test_exact_primitive_matches_the_hardware(probe, numbers, primitive):
    assert_same(probe(primitive, numbers), probe(primitive, numbers.cuda()))


@pytest.mark.gpu
def test_curves_match_the_hardware(probe, numbers):
    twin, hardware = probe("kCurves", numbers), probe("kCurves", numbers.cuda())
    torch.testing.assert_close(twin, hardware, rtol=0, atol=4 * 2.0**-24, equal_nan=True)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("primitive", "operand", "dtype"),
    [
        ("kMultiply", "TensorFloat", torch.float32),
        ("kMultiply", "Half", torch.float16),
        ("kMultiply", "BFloat16", torch.bfloat16),
        ("kShortMultiply", "Half", torch.float16),
        ("kShortMultiply", "BFloat16", torch.bfloat16),
    ],
)
def test_matrix_product_matches_the_hardware(probe, primitive, operand, dtype):
    if not has_tensor_cores():
        pytest.skip("needs sm_80")
    words = torch.randint(-9, 10, (4096,)).to(dtype)
    assert_same(probe(primitive, words, operand), probe(primitive, words.cuda(), operand))


def launch_each(plan, inputs, shape, dtype):
    """One launcher serves all the inputs."""
    device = inputs[0].device
    launch = backend_of(device).load(plan)
    outputs = [torch.full(shape, -1, dtype=dtype, device=device) for _ in inputs]
    for input, output in zip(inputs, outputs, strict=True):
        launch(Operands(input), output.view(-1))
    return [output.cpu() for output in outputs]


@pytest.fixture
def plan_group_product(plan_test_kernel):
    def plan(operand, columns):
        constants = {"Operand": operand, "kColumns": columns}
        return plan_test_kernel("hopper", constants, 1, 128, 2048 + 128 * columns, "GroupProduct")

    return plan


def factors(operand, columns):
    """Small integers, so that the order of a sum does not matter."""
    dtype = OPERANDS[operand]
    return torch.randint(-9, 10, (64 + columns, 128 // dtype.itemsize)).to(dtype)


def multiply(plan, rows):
    return launch_each(plan, [rows], (64, len(rows) - 64), torch.float32)[0]


@pytest.mark.parametrize(("operand", "columns"), GROUP_PRODUCTS)
def test_twin_group_product_matches_pytorch(plan_group_product, operand, columns):
    rows = factors(operand, columns)
    expected = rows[:64].float() @ rows[64:].float().T + torch.arange(64 * columns).view(64, -1)
    assert_same(multiply(plan_group_product(operand, columns), rows), expected)


@pytest.mark.gpu
@needs_hopper
@pytest.mark.parametrize(("operand", "columns"), GROUP_PRODUCTS)
def test_group_product_matches_the_hardware(plan_group_product, operand, columns):
    plan, rows = plan_group_product(operand, columns), factors(operand, columns)
    assert_same(multiply(plan, rows), multiply(plan, rows.cuda()))


def corners_for(dtype):
    return [(vectors * 16 // dtype.itemsize, *outer) for vectors, *outer in CORNERS]


@pytest.fixture
def plan_bulk_copies(plan_test_kernel):
    def plan(dtype, swizzles, rounds=False):
        size, source = dtype.itemsize, torch.empty(SOURCE_SHAPE)
        sizes = (MAPPED_COLUMNS, *source.shape[2::-1])
        strides = tuple(size * stride for stride in source.stride()[::-1])
        box = ((128 if swizzles else 112) // size, 8, 4, 4)
        maps = (TensorMap(0, 256, sizes, strides, box, swizzles, rounds),)
        box_bytes = size * math.prod(box)
        numbers = struct.pack("25i", box_bytes, *sum(corners_for(dtype), ()))
        tiling = bytes(MAP_BYTES) + numbers.ljust(MAP_BYTES, b"\0")
        return plan_test_kernel(
            "hopper", {}, 1, 128, 1024 + 2 * box_bytes, "BulkCopies", tiling, maps
        )

    return plan


def copy_boxes(plan, sources):
    shape = (len(CORNERS), *plan.tensor_maps[0].box[::-1])
    return launch_each(plan, sources, shape, sources.dtype)


def two_sources(dtype):
    """The second has a new address, which the launcher must put into its map."""
    return torch.arange(1, 1 + 2 * math.prod(SOURCE_SHAPE), dtype=dtype).view(2, *SOURCE_SHAPE)


@pytest.mark.parametrize(("dtype", "swizzles"), BULK_COPIES, ids=str)
def test_twin_bulk_copies_match_pytorch(plan_bulk_copies, dtype, swizzles):
    plan, sources = plan_bulk_copies(dtype, swizzles), two_sources(dtype)
    sizes, box = (MAPPED_COLUMNS, *SOURCE_SHAPE[2::-1]), plan.tensor_maps[0].box
    row = torch.arange(8)[:, None]
    for source, boxes in zip(sources, copy_boxes(plan, sources), strict=True):
        for corner, actual in zip(corners_for(dtype), boxes, strict=True):
            axes = zip(corner, box, sizes, strict=True)
            margins = [it for start, side, size in axes for it in (-start, start + side - size)]
            expected = pad(source[..., :MAPPED_COLUMNS], margins)
            if swizzles:
                expected = expected.unflatten(3, (8, -1))[:, :, row, row ^ row.T].flatten(3)
            assert_same(actual, expected)


@pytest.mark.gpu
@needs_hopper
@pytest.mark.parametrize(("dtype", "swizzles"), BULK_COPIES, ids=str)
def test_bulk_copies_match_the_hardware(plan_bulk_copies, dtype, swizzles):
    plan, sources = plan_bulk_copies(dtype, swizzles), two_sources(dtype)
    twin = copy_boxes(plan, sources)  # first, since it reports what would hang a GPU
    assert_same(twin, copy_boxes(plan, sources.cuda()))


@pytest.mark.parametrize(
    "where", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, needs_hopper])]
)
def test_bulk_copy_rounds_to_the_nearest_even_tf32(plan_bulk_copies, where):
    given, expected = (
        torch.tensor([[*words], [word | 2**31 for word in words]]).int()
        for words in (TF32_ROUNDINGS, TF32_ROUNDINGS.values())
    )
    sources = torch.zeros(1, *SOURCE_SHAPE, dtype=torch.int32)
    sources[0, 0, 0, :2, : len(TF32_ROUNDINGS)] = given
    plan = plan_bulk_copies(torch.int32, swizzles=False, rounds=True)
    (boxes,) = copy_boxes(plan, sources.to(where))
    actual = boxes[CORNERS.index((0, 0, 0, 0)), 0, 0, :2, : len(TF32_ROUNDINGS)]
    # Any NaN will do, if it is one in the 19 bits that the tensor cores read.
    is_nan = (actual & -(2**13)).view(torch.float32).isnan()
    is_right = torch.where(expected.view(torch.float32).isnan(), is_nan, actual == expected)
    wrong = torch.stack([given, actual, expected], -1)[~is_right].long() & 0xFFFFFFFF
    lines = ["{:08x} became {:08x}, not {:08x}".format(*words) for words in wrong.tolist()]
    assert not lines, "\n".join([f"on {where}:", *lines])


@pytest.mark.parametrize("architecture", [75, 80, 90])
def test_probes_compile(plan_test_kernel, plan_group_product, plan_bulk_copies, architecture):
    nvrtc = pytest.importorskip("sepconv.runtime.nvrtc", reason="needs cuda-bindings")
    primitives = ["kClamp", "kCurves", "kMemory", "kCopyGroups", "kLoadTransposed"]
    if architecture >= 80:
        primitives.append("kRectify")
    plans = [plan_test_kernel("probe", {"kPrimitive": it, "Operand": "Half"}) for it in primitives]
    if architecture == 90:
        plans += [plan_group_product(*it) for it in GROUP_PRODUCTS]
        plans.append(plan_bulk_copies(torch.int32, swizzles=True))
    for plan in plans:
        assert nvrtc.cubin(instantiation(plan), architecture)
