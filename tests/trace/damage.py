"""Seeded ways in which a stored trace gets damaged."""

import json
import re
import shutil

from allranks.trace.layout import MANIFEST


def remove(dice, data):
    return None


def cut(dice, data):
    """Never at the end of a line, which `drop_lines` does."""
    return data[: dice.choice([0, len(data) // 2, len(data) - 1, dice.randrange(len(data))])].rstrip(b"}\n")


def zero(dice, data):
    start = dice.randrange(len(data))
    stop = dice.choice([len(data), dice.randint(start + 1, len(data))])
    return data[:start] + bytes(stop - start) + data[stop:]


def flip_bits(dice, data):
    data = bytearray(data)
    for _ in range(dice.choice([1, 1, 6, 50])):
        data[dice.randrange(len(data))] ^= 1 << dice.randrange(8)
    return bytes(data)


def overwrite(dice, data):
    start, junk = dice.randrange(len(data)), dice.randbytes(dice.choice([6, 120]))
    return data[:start] + junk + data[start + len(junk) :]


def change_a_digit(dice, data):
    at = dice.choice([match.start() for match in re.finditer(rb"[0-9]", data)] or [0])
    return data[:at] + b"%d" % dice.randrange(10) + data[at + 1 :]


def drop_lines(dice, data):
    lines = data.splitlines(keepends=True)
    start = dice.randrange(len(lines))
    return b"".join(lines[:start] + lines[dice.choice([start + 1, len(lines)]) :])


def repeat_a_stretch(dice, data):
    start = dice.randrange(len(data))
    return data[: start + 120] + data[start:]


WAYS = (remove, cut, zero, flip_bits, overwrite, change_a_digit, drop_lines, repeat_a_stretch)


def damage(dice, trace, ways=WAYS):
    """Returns what was done."""
    size = json.loads((trace / MANIFEST).read_text())["size"]
    match dice.randrange(20):
        case 0:
            wrong = dice.choice([1, size - 1, size + 1, 10 * size])
            (trace / MANIFEST).write_text(json.dumps({"format": 1, "size": wrong, "created": 0}))
            return f"size {wrong}"
        case 1:
            shutil.rmtree(lost := dice.choice(sorted(trace.glob("rank-*"))))
            return f"remove {lost.name}"
    done = []
    files = sorted(path for path in trace.glob("rank-*/*") if path.stat().st_size)
    for path in dice.sample(files, min(len(files), dice.choice([1, 1, 1, 2, 4]))):
        way = dice.choice(ways)
        data = way(dice, path.read_bytes())
        path.unlink() if data is None else path.write_bytes(data)
        done.append(f"{way.__name__} {path.relative_to(trace)}")
    return ", ".join(done)
