"""Writes FLAC files with every choice that the format leaves to an encoder made at random."""

import numpy as np

FIXED = [[], [1], [2, -1], [3, -3, 1], [4, -6, 4, -1]]


def bits(value, count):
    return format(value & (1 << count) - 1, f"0{count}b") if count else ""


def packed(text):
    text += "0" * (-len(text) % 8)
    return int(text, 2).to_bytes(len(text) // 8)


def with_crc(data, polynomial, width):
    crc = 0
    for byte in data:
        crc ^= byte << width - 8
        for _ in range(8):
            crc = (crc << 1 ^ (crc >> width - 1) * polynomial) & (1 << width) - 1
    return data + crc.to_bytes(width // 8)


def residuals(draw, values, order):
    count = len(values) + order
    halvings = draw.choice([n for n in range(4) if count % (1 << n) == 0 and (count >> n > order or not n)])
    width, each = draw.choice([4, 5]), count >> halvings
    text = bits(width - 4, 2) + bits(halvings, 4)
    for end in range(each - order, len(values) + 1, each):
        part = values[max(end - each, 0) : end]
        folded = [2 * value if value >= 0 else -2 * value - 1 for value in part]
        needed = max(folded, default=0).bit_length()
        rice = max(needed - draw.choice([0, 1, 3, 8]), 0)
        if rice >= (1 << width) - 1 or draw.random() < 0.2:
            text += "1" * width + bits(needed, 5) + "".join(bits(value, needed) for value in part)
        else:
            text += bits(rice, width) + "".join("0" * (value >> rice) + "1" + bits(value, rice) for value in folded)
    return text


def subframe(draw, values, depth):
    wasted = min(((value & -value).bit_length() - 1 for value in values if value), default=0)
    values, depth = [value >> wasted for value in values], depth - wasted
    flag = "1" + "0" * (wasted - 1) + "1" if wasted else "0"
    order = draw.randrange(min(draw.choice([5, 33]), len(values)))
    if len(set(values)) == 1:
        return bits(0, 7) + flag + bits(values[0], depth)
    if draw.random() < 0.1:
        return bits(1, 7) + flag + "".join(bits(value, depth) for value in values)
    if order < len(FIXED) and (not order or draw.random() < 0.5):
        kind, weights, shift, stated = 8 + order, FIXED[order], 0, ""
    else:
        precision = draw.randint(1, 15)
        weights = [draw.randrange(-(1 << precision - 1), 1 << precision - 1) for _ in range(order)]
        kind, shift = 31 + order, min(precision + draw.randrange(3), 15)
        stated = bits(precision - 1, 4) + bits(shift, 5) + "".join(bits(weight, precision) for weight in weights)
    errors = [
        values[i] - (sum(weight * values[i - 1 - j] for j, weight in enumerate(weights)) >> shift)
        for i in range(order, len(values))
    ]
    first = "".join(bits(value, depth) for value in values[:order])
    return bits(kind, 7) + flag + first + stated + residuals(draw, errors, order)


def frame(draw, values, depth, number, is_variable, spoil):
    layout, signals = values.shape[1] - 1, [(signal, depth) for signal in values.T]
    if layout == 1:
        left, right = signals
        side, mid = (left[0] - right[0], depth + 1), (left[0] + right[0] >> 1, depth)
        layout, signals = draw.choice([(1, signals), (8, [left, side]), (9, [side, right]), (10, [mid, side])])
    header = bytes([0xFF, 0xF8 + is_variable, 7 << 4, layout << 4]) + chr(number).encode()
    body = packed("".join(subframe(draw, signal.tolist(), own) for signal, own in signals))
    return with_crc(with_crc(header + (len(values) - 1).to_bytes(2), 0x07, 8) + spoil(body), 0x8005, 16)


def random_flac(draw, spoil=lambda body: body):
    """A file, and its values at the top of 32 bits. `spoil` may change a frame before its checksum is taken."""
    depth, channels = draw.choice([8, 16, 24]), draw.choice([1, 2, 2, 3, 8])
    is_variable, block = draw.random() < 0.5, draw.choice([16, 40, 64])
    sizes = [draw.randint(16, block) if is_variable else block for _ in range(2)] + [draw.randint(1, block)]
    random, blocks = np.random.default_rng(draw.randrange(1 << 30)), []
    for size in sizes:
        loudness = draw.choice([1, 4, depth])
        values = random.integers(-(1 << loudness - 1), 1 << loudness - 1, (draw.choice([1, size, size]), channels))
        blocks.append(np.broadcast_to(values & -1 << draw.choice([0, 0, 3]), (size, channels)))
    info = bits(16 if is_variable else block, 16) + bits(block, 16) + bits(0, 48) + bits(8000, 20)
    info += bits(channels - 1, 3) + bits(depth - 1, 5) + bits(sum(sizes), 36) + bits(0, 128)
    file = b"fLaC\0\0\0\x22" + packed(info) + b"\x81\0\0\3\0\0\0"
    for number, values in enumerate(blocks):
        file += frame(draw, values, depth, sum(sizes[:number]) if is_variable else number, is_variable, spoil)
    return file, (np.concatenate(blocks) << 32 - depth).astype(np.int32)
