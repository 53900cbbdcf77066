// Cuts each expert's rows into tiles of TILE_ROWS, and lists (expert, first row, end row, 0) for each.
//
// One workgroup, in which a thread takes a run of groups. The first and last groups are the rows before offsets[0]
// and past offsets[-1], whose expert is -1. The host knows only an upper bound on the number of tiles; the spare
// entries are empty. Bad offsets give no tiles at all.
#include "prefix.wgsl"

const GROUPS = EXPERTS + 2u;
const SPAN = (GROUPS + THREADS - 1u) / THREADS;

fn first_row(group: u32) -> i32 {
    if group == 0u {
        return 0;
    }
    if group == GROUPS {
        return i32(params.row_count);
    }
    return offsets_load(group - 1u);
}

fn run(workgroup: u32, thread: u32) {
    let end_group = min((thread + 1u) * SPAN, GROUPS);
    var tiles_and_faults = vec2u();
    for (var group = thread * SPAN; group < end_group; group++) {
        let first = first_row(group);
        let end = first_row(group + 1u);
        tiles_and_faults += vec2u((u32(end - first) + TILE_ROWS - 1u) / TILE_ROWS, u32(first > end));
    }
    let sums = prefix_sum(tiles_and_faults, thread);
    var used = 0u;
    if sums.total.y > 0u {
        flag_fault();
    } else {
        used = sums.total.x;
        var tile = sums.before.x;
        for (var group = thread * SPAN; group < end_group; group++) {
            let expert = select(i32(group) - 1, -1, group > EXPERTS);
            let end = first_row(group + 1u);
            for (var first = first_row(group); first < end; first += i32(TILE_ROWS)) {
                table_store4(4u * tile, 4u, vec4i(expert, first, min(first + i32(TILE_ROWS), end), 0));
                tile++;
            }
        }
    }
    for (var tile = used + thread; tile < params.tile_count; tile += THREADS) {
        table_store4(4u * tile, 4u, vec4i());
    }
}
