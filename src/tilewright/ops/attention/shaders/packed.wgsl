// Finds a block's sequence in a packed batch, which is addressed as one long sequence.
//
// The bounds 0, the offsets, and the total cut it into segments, of which the first and last belong to no sequence.
// Segment s has the blocks from `bound * GROUP / ROWS + s` on, which leaves room for its last, partly filled one.

// A segment's first query and first key.
fn bounds_of(segment: u32) -> vec2i {
    if segment == 0u {
        return vec2i();
    }
    if segment > params.sequences + 1u {
        return vec2i(i32(params.q_len), i32(params.capacity));
    }
    return vec2i(q_offsets_load(segment - 1u), kv_offsets_load(segment - 1u));
}

fn is_sequence(segment: u32) -> bool {
    return segment >= 1u && segment <= params.sequences;
}

fn is_valid(segment: u32) -> bool {
    let first = bounds_of(segment);
    let end = bounds_of(segment + 1u);
    let total = vec2i(i32(params.q_len), i32(params.capacity));
    let longest = select(total, vec2i(i32(params.max_q_len), i32(params.max_kv_len)), is_sequence(segment));
    return all((first >= vec2i()) & (first <= end) & (end <= total) & (end - first <= longest));
}

fn first_block(segment: u32) -> u32 {
    return u32(bounds_of(segment).x) * GROUP / ROWS + segment;
}

fn locate_rows(row_block: u32) -> bool {
    // The search may never land on a bad segment, so each is checked by the block of its own number.
    if row_block < params.sequences + 2u && !is_valid(row_block) {
        flag_fault();
    }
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
