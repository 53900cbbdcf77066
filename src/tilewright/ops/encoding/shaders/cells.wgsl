// Finds the corners of the cell that holds a point, by the rule in levels.py. Bit `axis` of a corner picks its side.
// An axis that the grid lacks has a multiplier of 0, and all its weight on the lower side.

struct Level {
    scale: f32,
    start: u32,
    size: u32,
    stride: i32,
}

struct Cell {
    level: Level,
    lowest: vec4u,
    multipliers: vec4u,
    // The weights of the upper sides, and their derivatives.
    uppers: vec4f,
    slopes: vec4f,
    // A NaN of the point, or 0.
    nan_or_zero: f32,
}

fn upper_sides(corner: u32) -> vec4<bool> {
    return (vec4u(corner) & vec4u(1u, 2u, 4u, 8u)) != vec4u();
}

fn entry_of(cell: Cell, corner: u32) -> u32 {
    let terms = (cell.lowest + vec4u(upper_sides(corner))) * cell.multipliers;
    let hash = (terms.x ^ terms.y ^ terms.z ^ terms.w) & (cell.level.size - 1u);
    var key = select(terms.x + terms.y + terms.z + terms.w, hash, cell.level.stride < 0);
    // Rare inside [0, 1].
    if key >= cell.level.size {
        key %= cell.level.size;
    }
    return cell.level.start + key;
}

fn weight_of(cell: Cell, corner: u32) -> f32 {
    let factors = select(1.0 - cell.uppers, cell.uppers, upper_sides(corner));
    return factors.x * factors.y * factors.z * factors.w;
}

fn slope_of(cell: Cell, corner: u32, axis: u32) -> f32 {
    let is_upper = upper_sides(corner);
    let weights = select(1.0 - cell.uppers, cell.uppers, is_upper);
    let factors = select(weights, select(-cell.slopes, cell.slopes, is_upper), vec4u(0u, 1u, 2u, 3u) == vec4u(axis));
    return factors.x * factors.y * factors.z * factors.w;
}
