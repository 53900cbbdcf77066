// The bias, the penalties and the mask, in one pass. A thread takes four logits, as bits. A bad slot gives NaN.

const NAN_BITS = 0x7fc00000u;
const EXPONENT_BITS = 0x7f800000u;

// `by` holds the penalties for repetition, presence and frequency. None of them changes an infinity.
fn penalised(logit: u32, offset: u32, seen: i32, by: vec3f) -> u32 {
    let is_special = (vec2u(logit, offset) & vec2u(EXPONENT_BITS)) == vec2u(EXPONENT_BITS);
    if any(is_special) {
        return select(select(offset, logit, is_special.x), NAN_BITS, all(is_special) && logit != offset);
    }
    var x = bitcast<f32>(logit) + bitcast<f32>(offset);
    if seen > 0 {
        x = select(x / by.x, x * by.x, x < 0.0);
    }
    if seen > 1 {
        x -= by.y + by.z * f32(seen >> 1u);
    }
    return bitcast<u32>(x);
}

fn run(group: u32, thread: u32) {
    let row = group / BLOCKS;
    let column = 4u * (group % BLOCKS * THREADS + thread);
    if column >= VOCAB {
        return;
    }
    let left = VOCAB - column;
    var bits = logits_load4(row * VOCAB + column, left);
#if slots
    let slot = slots_load(row);
    if u32(slot) < params.lines {
        let seen = counts_load4(u32(slot) * VOCAB + column, left);
        let offsets = bias_load4(u32(slot) * VOCAB + column, left);
        let by = vec3f(penalties_load(3u * row), penalties_load(3u * row + 1u), penalties_load(3u * row + 2u));
#for lane in range(4)
        bits[{{ lane }}] = penalised(bits[{{ lane }}], offsets[{{ lane }}], seen[{{ lane }}], by);
#endfor
    } else if slot != -1 {
        bits = vec4u(NAN_BITS);
        flag_fault();
    }
#endif
#if mask
    let word = mask_load(row * ((VOCAB + MASK_BITS - 1u) / MASK_BITS) + column / MASK_BITS) >> (column % MASK_BITS);
    bits = select(bits, vec4u(NEGATIVE_INFINITY_BITS), (vec4u(word) & vec4u(1u, 2u, 4u, 8u)) == vec4u());
#endif
    adjusted_store4(row * VOCAB + column, left, bits);
}
