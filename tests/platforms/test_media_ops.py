import pytest

from paceline.conformance import media


@pytest.fixture
def rig(rig):
    if rig.name == "tpu":
        pytest.skip("a TPU runs no encoder of media")
    if rig.name == "cpu":
        rig.prompt_lengths = 300, 131, 63  # past one chunk of keys
    return rig


@pytest.mark.parametrize(
    ("heads", "dim", "rotates", "has_norms"),
    [((2, 2), 72, True, False), ((4, 2), 80, True, True), ((1, 1), 64, False, False)],
)
def test_segments_attend_both_ways_and_not_to_each_other(rig, heads, dim, rotates, has_norms):
    media.check_segments(rig, heads, dim, rotates, has_norms)


@pytest.mark.parametrize("window", [None, 21])
def test_a_decoder_rotates_by_token_and_sees_ahead_inside_an_image(rig, window):
    media.check_image_steps(rig, 16, is_two_way=True, window=window)
