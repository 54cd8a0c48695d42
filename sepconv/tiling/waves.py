"""How many blocks share a launch's tiles, where each block goes through several."""

# Blocks that live long drift apart, until the halo and the half-written lines that one has touched
# are no longer in the L2 cache for its neighbour. Past the first count, a block gets the second.
LONG_LIFE_TILES, SHORT_LIFE_TILES = 28, 8


def count_blocks(tiles: int, wave: int) -> int:
    """A `wave` of them runs at a time."""
    waves = tiles // (wave * SHORT_LIFE_TILES) if tiles > wave * LONG_LIFE_TILES else 1
    return min(tiles, wave * waves)
