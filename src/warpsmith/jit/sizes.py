"""The integer arithmetic of grids and tiles."""

WARP = 32  # lanes


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(value: float, most: int) -> int:
    """The largest power of two that is at most `value`, kept within 1 and `most`."""
    return 1 << (max(1, min(int(value), most)).bit_length() - 1)
