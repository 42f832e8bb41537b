"""The answers are read from the rules in torch's `sdp_utils.cpp`, for training with no dropout."""

import pytest

from stages.models.packing import flash_takes

A100, A10, L40S, H100, B200, RTX_5090, T4 = (8, 0), (8, 6), (8, 9), (9, 0), (10, 0), (12, 0), (7, 5)


@pytest.mark.parametrize("gpu", [A100, A10, L40S, H100, B200, RTX_5090])
def test_heads_of_256_get_flash_attention_from_ampere_on(gpu):
    assert [flash_takes(width, gpu) for width in (64, 192, 232, 256, 264, 60)] == [True] * 4 + [False] * 2


@pytest.mark.parametrize("width", [200, 224])
def test_heads_just_above_192_need_a_gpu_with_much_shared_memory(width):
    assert [gpu for gpu in (A100, A10, L40S, H100, B200, RTX_5090) if flash_takes(width, gpu)] == [A100, H100, B200]


def test_turing_has_no_flash_attention():
    assert not flash_takes(64, T4)
