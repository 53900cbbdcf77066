// Finds a block's sequence in a packed batch. A bad segment is skipped here, and check_offsets.wgsl reports it.
//
// Segment s has the blocks from `bound * GROUP / ROWS + s` on, which leaves room for its last, partly filled one.
#include "segments.wgsl"

fn first_block(segment: u32) -> u32 {
    return u32(bounds_of(segment).x) * GROUP / ROWS + segment;
}

fn locate_rows(row_block: u32) -> bool {
    var segment = 0u;
    for (var span = params.sequences + 2u; span > 1u; span -= span / 2u) {
        segment += select(0u, span / 2u, first_block(segment + span / 2u) <= row_block);
    }
    let first = bounds_of(segment);
    let lengths = bounds_of(segment + 1u) - first;
    let blocks = (u32(lengths.x) * GROUP + ROWS - 1u) / ROWS;
    let rank = row_block - first_block(segment);
    block.first_row = (blocks - 1u - rank) * ROWS;
    block.q_first = u32(first.x);
    block.q_len = u32(lengths.x);
    block.kv_first = u32(first.y);
    block.is_sequence = is_sequence(segment);
    block.kv_len = select(0, lengths.y, block.is_sequence);
    return is_valid(segment) && rank < blocks;
}
