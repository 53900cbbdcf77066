// A packed batch is addressed as one long sequence. The bounds 0, the offsets, and the total cut it into segments, of
// which the first and last belong to no sequence.

// A segment's first query and first key.
fn bounds_of(segment: u32) -> vec2i {
    var bounds = vec2i();
    if segment > params.sequences + 1u {
        bounds = vec2i(i32(params.q_len), i32(params.kv_total));
    } else if segment > 0u {
        bounds = vec2i(q_offsets_load(segment - 1u), kv_offsets_load(segment - 1u));
    }
    return bounds;
}

fn is_sequence(segment: u32) -> bool {
    return segment >= 1u && segment <= params.sequences;
}

fn is_valid(segment: u32) -> bool {
    let first = bounds_of(segment);
    let end = bounds_of(segment + 1u);
    let total = vec2i(i32(params.q_len), i32(params.kv_total));
    let longest = select(total, vec2i(i32(params.max_q_len), i32(params.max_kv_len)), is_sequence(segment));
    return all((first >= vec2i()) & (first <= end) & (end <= total) & (end - first <= longest));
}
