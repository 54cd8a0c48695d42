"""The host twins of the primitives, against PyTorch and against the hardware."""

import math

import pytest
import torch

EDGES = [0.0, -0.0, math.inf, -math.inf, math.nan, 65504, 65519.9, 65520, 3.4e38, 1e-40]
TIES = [1 + 2.0**-11, 1 + 3 * 2.0**-11, 1 + 2.0**-8, 1 + 3 * 2.0**-8, 2.0**-25, 3 * 2.0**-25]
THREADS = 2**16


@pytest.fixture
def probe(run_test_kernel):
    def run(primitive, words, operand="Half", has_tf32=True):
        constants = {"kPrimitive": primitive, "Operand": operand, "kHasTf32": has_tf32}
        words = words.view(torch.float32)
        blocks = words.numel() // 128
        output = torch.empty_like(words)
        return run_test_kernel("probe", constants, words, output, blocks, 32, 512).cpu()

    return run


@pytest.fixture
def numbers():
    words = torch.randn(THREADS, 4) * torch.logspace(-9, 6, THREADS)[:, None]
    special = torch.tensor(EDGES + TIES)
    words[: 2 * len(special), :2] = torch.cat([special, -special])[:, None]
    words.view(torch.int32)[:, 2] = torch.arange(THREADS)  # every float16
    return words


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def conversions(output):
    return (
        output.view(torch.float16)[:, 0:2],
        output.view(torch.bfloat16)[:, 2:4],
        output[:, 2],
        output[:, 3],
    )


def has_tensor_cores():
    return torch.cuda.get_device_capability() >= (8, 0)


def test_twin_conversions_match_pytorch(probe, numbers):
    halves, bfloats, widened, tf32 = conversions(probe("kConvert", numbers))
    assert_same(halves, numbers[:, :2].half())
    assert_same(bfloats, numbers[:, :2].bfloat16())
    assert_same(widened, numbers.view(torch.float16)[:, 4].float())
    assert tf32[len(EDGES)] == 1 + 2.0**-10  # a tie goes away from zero


@pytest.mark.gpu
def test_conversions_match_the_hardware(probe, numbers):
    twin, hardware = (
        probe("kConvert", words, has_tf32=has_tensor_cores()) for words in (numbers, numbers.cuda())
    )
    assert_same(conversions(twin), conversions(hardware))


@pytest.mark.gpu
@pytest.mark.parametrize("primitive", ["kClamp", "kMemory", "kShortCopies", "kLoadMatrices"])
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
