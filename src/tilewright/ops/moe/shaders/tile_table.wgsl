// Cuts each expert's rows into tiles of TILE_ROWS, and lists (expert, first row, end row, 0) for each.
//
// One workgroup, in which a thread takes a span of owners. The first and last stand for the rows before offsets[0]
// and past offsets[-1], whose expert is -1. The host knows only an upper bound on the number of tiles; the spare
// entries are empty. Bad offsets give no tiles at all.
#include "prefix.wgsl"

const OWNERS = EXPERTS + 2u;
const SPAN = (OWNERS + THREADS - 1u) / THREADS;

fn first_row(owner: u32) -> i32 {
    if owner == 0u {
        return 0;
    }
    if owner == OWNERS {
        return i32(params.row_count);
    }
    return offsets_load(owner - 1u);
}

fn run(group: u32, thread: u32) {
    let end_owner = min((thread + 1u) * SPAN, OWNERS);
    var tiles_and_faults = vec2u();
    for (var owner = thread * SPAN; owner < end_owner; owner++) {
        let first = first_row(owner);
        let end = first_row(owner + 1u);
        tiles_and_faults += vec2u((u32(end - first) + TILE_ROWS - 1u) / TILE_ROWS, u32(first > end));
    }
    let sums = prefix_sum(tiles_and_faults, thread);
    var used = 0u;
    if sums.total.y > 0u {
        flag_fault();
    } else {
        used = sums.total.x;
        var tile = sums.before.x;
        for (var owner = thread * SPAN; owner < end_owner; owner++) {
            let expert = select(i32(owner) - 1, -1, owner > EXPERTS);
            let end = first_row(owner + 1u);
            for (var first = first_row(owner); first < end; first += i32(TILE_ROWS)) {
                table_store4(4u * tile, 4u, vec4i(expert, first, min(first + i32(TILE_ROWS), end), 0));
                tile++;
            }
        }
    }
    for (var tile = used + thread; tile < params.tile_count; tile += THREADS) {
        table_store4(4u * tile, 4u, vec4i());
    }
}
