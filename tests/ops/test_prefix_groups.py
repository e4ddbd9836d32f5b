import numpy as np

from rollout.ops.batches import SCRATCH_PAGE, DecodeBatch
from rollout.ops.decode_shapes import find_prefix_groups, is_worth_grouping
from rollout.ops.page_lists import compress


def batch_of(pages, prompt_pages):
    unused = np.zeros(len(pages), np.int32)
    return DecodeBatch(unused, unused, unused, unused, np.array(pages), np.array(prompt_pages), unused)


def test_rows_that_share_a_prompt_are_grouped_wherever_they_sit():
    pages = [[1, 2, 10], [3, 11, 0], [1, 2, 12], [4, 5, 13], [3, 14, 0], [1, 2, 15], [16, 0, 0], [17, 0, 0]]
    batch = batch_of(pages, [2, 1, 2, 2, 1, 2, 0, 0])
    groups = find_prefix_groups(batch, width=4, capacity=8)
    assert (groups.leaders.tolist(), groups.saved_pages) == ([0, 1], 5)
    assert groups.places.tolist() == [0, 4, 1, -1, 5, 2, -1, -1]
    assert find_prefix_groups(batch, width=4, capacity=1).places.tolist() == [0, -1, 1, -1, -1, 2, -1, -1]


def test_a_prompt_with_many_samples_takes_several_groups():
    groups = find_prefix_groups(batch_of([[1, 10 + row] for row in range(5)], [1] * 5), width=2, capacity=8)
    assert groups.places.tolist() == [0, 1, 2, 3, -1]


def test_grouping_is_chosen_for_long_prompts_only():
    page_bytes = 16 * 4096
    assert is_worth_grouping(32 * 15 * 256, page_bytes, rows=512)
    assert not is_worth_grouping(7 * 16, page_bytes, rows=8)


def test_short_prompts_are_grouped_only_while_their_groups_are_nearly_whole():
    # Two steps with 256-token prompts, where an H100 gained 0.48 ms and lost 0.46 ms by it.
    assert is_worth_grouping(6720, 16 * 4096, rows=512)
    assert not is_worth_grouping(5130, 16 * 4096, rows=480)


def test_page_lists_skip_shared_pages_and_pad_with_the_scratch_page():
    table = np.array([[1, 2, 3], [4, 5, 9]], np.int32)
    lists = compress(table, np.array([2, 0]), np.array([33, 32]), page_size=16, rows=3)
    assert [each.tolist() for each in lists] == [[0, 1, 3, 4], [3, 4, 5, SCRATCH_PAGE], [1, 16, 1]]
