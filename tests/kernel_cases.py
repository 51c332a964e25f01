"""What holds a fused kernel, in C or in Triton, to its torch twin. Memory that it must not read is poisoned."""

import torch

from inf_llm.cache.allocators import in_memory
from inf_llm.kernels.attention import Geometry
from inf_llm.kernels.backend import TORCH
from inf_llm.kernels.choice import Stored
from inf_llm.kernels.index import CompactKeys, Moments
from inf_llm.kernels.inputs import Gaps, Inputs
from inf_llm.kernels.pages import Blocks, Pages
from inf_llm.kernels.rope import Rope

TOLERANCE = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2}
# The head's size, the heads in a group, the page's size, what is stored (a number is an index's bits), and the rest.
ATTENTION = [
    (64, 3, 32, torch.float32, {}),
    (128, 4, 64, torch.bfloat16, {}),
    (80, 7, 5, torch.int8, dict(window=23)),
]
CHOICES = [(64, 3, 32, torch.float32, {}), (80, 7, 5, torch.int8, {}), (128, 1, 19, torch.bfloat16, {})]
CHOICES += [(64, 2, 8, 4, {}), (96, 2, 16, 2, {})]
ROWS = [[(1, 1), (1, 531), (1, 63)], [(37, 37), (1, 70), (19, 111)]]  # Each span's queries and keys.


def poisoned(planes, capacity):
    planes.resize(capacity, ())
    for plane in planes.planes:
        plane.fill_(torch.nan if plane.is_floating_point() else 127)
    return planes


def places(slots, page_size):
    return (slots[..., None] * page_size + torch.arange(page_size, device=slots.device)).flatten(-2)


def geometry_of(head_dim, group, extra):
    return Geometry(2 * group, 2, head_dim, Rope(100 ** -torch.linspace(0, 1, head_dim // 2)), head_dim**-0.5, **extra)


def attention_case(device, dtype, head_dim, group, page_size, stored, extra, rows, skip=3, gaps=None, buffers=None):
    torch.manual_seed(0)
    sizes, lengths = map(list, zip(*rows, strict=True))
    width = -(-(skip + max(lengths)) // page_size)
    pages = poisoned(Pages((2, page_size, head_dim), stored, in_memory(device)), len(rows) * width)
    table = torch.stack([torch.randperm(len(rows) * width).view(-1, width) for _ in range(2)], 1).to(device)
    for slots, length in zip(table, lengths, strict=True):
        tokens = pages.encode(*torch.randn(2, 2, length, head_dim).to(device, dtype))
        pages.write(places(slots, page_size)[:, skip : skip + length], tokens)
    q = torch.randn(sum(sizes), 2 * group, head_dim).to(device, dtype) * (4 if dtype == torch.float32 else 1)
    spans = Inputs(device, buffers).spans(sizes, lengths, skip, width * page_size - skip, gaps)
    return q, table, spans, pages, geometry_of(head_dim, group, extra)


def check_attention(backend, device, dtype, head_dim, group, page_size, stored, extra, rows):
    def assert_close(actual, expected):
        torch.testing.assert_close(actual, expected, atol=TOLERANCE[dtype], rtol=0)

    shape = device, dtype, head_dim, group, page_size, stored
    is_decoding = max(size for size, _ in rows) == 1
    for gaps in (None, Gaps([length // 3 for _, length in rows], [70, 0, 9][: len(rows)], 2000)):
        exact, padded = (attention_case(*shape, extra, rows, gaps=gaps, buffers=each) for each in (None, {}))
        near = TORCH.attend_near(*exact)
        for each in (backend, TORCH) if is_decoding else (backend,):
            assert_close(tuple(each.attend_near(*padded)), tuple(near))
    sink_logits = torch.randn(2 * group).to(device) + 3
    assert_close(backend.attend_spans(*padded, sink_logits), TORCH.attend_spans(*exact, sink_logits))

    if is_decoding:  # Each query goes on to some whole pages, or to none.
        lengths = [length // page_size * page_size for _, length in rows]
        extra = {name: value for name, value in extra.items() if name != "window"}
        gaps = Gaps(lengths, [1, 300, 77][: len(rows)], 2000)
        far = attention_case(*shape, extra, [(1, length) for length in lengths], skip=0, gaps=gaps)
        expected = TORCH.attend_far(*far, near)
        assert_close(backend.attend_far(*far, near).float(), expected)


def check_choice(backend, device, dtype, head_dim, group, page_size, stored, extra, shortlist, tokens, count):
    torch.manual_seed(0)
    shape, slots = (2, page_size, head_dim), torch.randperm(2 * count)[:count].to(device) + 1
    keys = (
        (torch.randn(2, count, page_size, head_dim) + torch.randn(2, count, 1, head_dim))
        .flatten(1, 2)
        .to(device, dtype)
    )
    moments = poisoned(Moments(shape, in_memory(device)), 2 * count + 1)
    moments.write(slots, keys)
    if isinstance(stored, int):
        source = poisoned(CompactKeys(shape, stored, in_memory(device)), 2 * count + 1)
        source.write(slots, keys)
    else:
        source = poisoned(Pages(shape, stored, in_memory(device)), 2 * count + 1)
        source.write(places(slots, page_size), source.encode(keys, keys))
    table = torch.stack([slots, slots.flip(0)])
    table[0, 1:3] = table[1, 12:] = -1
    # The first row's last token watches three blocks more. The second row's tokens take a few, and none.
    listed = [(0, count - 4, 5, 0)] * (tokens - 3) + [(0, count - 3, 5, count), (1, 10, 3, 12), (1, 0, 0, 0)]
    blocks = Blocks(table, torch.tensor(listed).to(device), 5, 4, shortlist, 2)
    q, near = torch.randn(tokens, 2 * group, head_dim).to(device, dtype), torch.randn(tokens, 2 * group).to(device) + 5
    earlier = torch.randn(tokens, count).clamp_min(0).to(device) * (torch.arange(tokens) > 0)[:, None].to(device)
    args = q, near, earlier, blocks, Stored(source, moments, geometry_of(head_dim, group, extra), 100)
    actual, expected = backend.choose_blocks(*args), TORCH.choose_blocks(*args)
    assert torch.equal(actual.taken, expected.taken)
    torch.testing.assert_close(actual.scores, expected.scores, atol=1e-6, rtol=1e-3)
    assert (expected.taken > 0).sum(-1)[-3:, 0].tolist() == [5, 3, 0]
    assert (expected.scores[-3] > 0).sum() >= min(shortlist, count - 5) + 3
