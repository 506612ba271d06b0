SWAP = 0  # knob: 0, 1


def run(x, scale):
    return scale * x if SWAP else x * scale
