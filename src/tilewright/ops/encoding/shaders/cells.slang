// Finds the corners of the cell that holds a point, by the rule in levels.py. Bit `axis` of a corner picks its side.
// An axis that the grid lacks has a multiplier of 0, and all its weight on the lower side.

struct Level {
    float scale;
    uint start;
    uint size;
    int stride;
}

bool4 upper_sides(uint corner) { return (corner & uint4(1, 2, 4, 8)) != 0; }

float product(float4 factors) { return factors.x * factors.y * factors.z * factors.w; }

struct Cell {
    Level level;
    uint4 lowest;
    uint4 multipliers;
    // The weights of the upper sides, and their derivatives.
    float4 uppers;
    float4 slopes;
    // A NaN of the point, or 0.
    float nan_or_zero;

    [ForceInline] uint entry(uint corner) {
        let terms = (lowest + uint4(upper_sides(corner))) * multipliers;
        let hash = (terms.x ^ terms.y ^ terms.z ^ terms.w) & (level.size - 1);
        var key = select(level.stride < 0, hash, terms.x + terms.y + terms.z + terms.w);
        // Rare inside [0, 1].
        [branch] if (key >= level.size) key %= level.size;
        return level.start + key;
    }

    [ForceInline] float weight(uint corner) { return product(select(upper_sides(corner), uppers, 1.0 - uppers)); }

    [ForceInline] float slope(uint corner, uint axis) {
        let is_upper = upper_sides(corner);
        let weights = select(is_upper, uppers, 1.0 - uppers);
        return product(select(uint4(0, 1, 2, 3) == axis, select(is_upper, slopes, -slopes), weights));
    }
}
