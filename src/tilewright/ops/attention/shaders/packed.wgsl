// Finds a block's sequence in a packed batch. A bad segment is skipped here, and check_offsets.wgsl reports it.
//
// Segment s has the blocks from `bound * GROUP / ROWS + s` on, which leaves room for its last, partly filled one.
// With pages, sequences of one query are left to a launch of DECODES, where each sequence has the blocks of one query.
#include "segments.wgsl"

fn first_block(segment: u32) -> u32 {
    return u32(bounds_of(segment).x) * GROUP / ROWS + segment;
}

fn locate_rows(row_block: u32) -> Block {
#if DECODES
    let segment = row_block / params.row_blocks + 1u;
    let rank = row_block % params.row_blocks;
#else
    var segment = 0u;
    for (var span = params.sequences + 2u; span > 1u; span -= span / 2u) {
        segment += select(0u, span / 2u, first_block(segment + span / 2u) <= row_block);
    }
    let rank = row_block - first_block(segment);
#endif
    let first = bounds_of(segment);
    let lengths = bounds_of(segment + 1u) - first;
    let blocks = (u32(lengths.x) * GROUP + ROWS - 1u) / ROWS;
    var found = Block();
    found.first_row = (blocks - 1u - rank) * ROWS;
    found.q_first = u32(first.x);
    found.q_len = u32(lengths.x);
    found.kv_first = {{ "segment - 1u" if table else "u32(first.y)" }};
    found.is_sequence = is_sequence(segment);
    found.kv_len = select(0, lengths.y, found.is_sequence);
    found.has_rows = is_valid(segment) && rank < blocks;
#if table
    found.has_rows &= {{ "" if DECODES else "!" }}(found.is_sequence && lengths.x == 1);
#endif
    return found;
}
