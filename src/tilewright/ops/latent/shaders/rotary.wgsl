// RoPE on ROPE channels of `x`.
#include "math.wgsl"

// Four of the channels that begin at `start`. Any past the last repeat it.
fn rotated4(start: u32, first: u32, position: i32) -> vec4f {
    var result = vec4f();
    for (var lane = 0u; lane < 4u; lane++) {
        let channel = min(first + lane, ROPE - 1u);
#if INTERLEAVED
        let pair = channel / 2u;
        let partner = channel ^ 1u;
#else
        let pair = channel % (ROPE / 2u);
        let partner = (channel + ROPE / 2u) % ROPE;
#endif
        let turn = params.scale * sin_cos(f32(position) * inv_freq_load(pair));
        let value = x_load(start + channel) * turn.y + x_load(start + partner) * select(-turn.x, turn.x, partner < channel);
        result = select(result, vec4f(value), vec4u(0u, 1u, 2u, 3u) == vec4u(lane));
    }
    return result;
}
