// The tile scheduler: cuts each expert's rows into tiles of BLOCK_M, and lists (expert, first row, end row, 0) for each.
//
// One workgroup, in which a thread takes a span of owners. The first and last stand for the rows before offsets[0]
// and past offsets[-1], whose expert is -1. The host knows only an upper bound on the number of tiles; the spare
// entries are empty. With bad offsets, all rows are tiles of expert -2.
#include "prefix_sum.wgsl"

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
        tiles_and_faults += vec2u((u32(end - first) + BLOCK_M - 1u) / BLOCK_M, u32(first > end));
    }
    let sums = prefix_sum(tiles_and_faults, thread);
    var used = 0u;
    if sums.total.y > 0u {
        flag_fault();
        used = (params.row_count + BLOCK_M - 1u) / BLOCK_M;
        for (var tile = thread; tile < used; tile += THREADS) {
            table_store4(4u * tile, 4u, vec4i(-2, i32(tile * BLOCK_M), i32(min((tile + 1u) * BLOCK_M, params.row_count)), 0));
        }
    } else {
        used = sums.total.x;
        var tile = sums.before.x;
        for (var owner = thread * SPAN; owner < end_owner; owner++) {
            let expert = select(i32(owner) - 1, -1, owner > EXPERTS);
            let end = first_row(owner + 1u);
            for (var first = first_row(owner); first < end; first += i32(BLOCK_M)) {
                table_store4(4u * tile, 4u, vec4i(expert, first, min(first + i32(BLOCK_M), end), 0));
                tile++;
            }
        }
    }
    for (var tile = used + thread; tile < params.tile_count; tile += THREADS) {
        table_store4(4u * tile, 4u, vec4i());
    }
}
