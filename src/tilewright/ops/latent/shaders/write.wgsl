// The cache write. A token's first workgroup normalises its latent and rotates its key, and its others copy the rest.
// A thread takes four channels, so THREADS cover the widest latent.
#include "limits.wgsl"
#include "rotary.wgsl"
#from "reduce.wgsl" import workgroup_reduce with context
{{ workgroup_reduce("sum_all", "f32", "sum") }}

const SKIPPED = 0xffffffffu;
const OUT_OF_RANGE = 0xfffffffeu;

// The token's slot, counted from the start of the pool, or one of those two.
fn find_slot(token: u32, position: i32) -> u32 {
#if slots
    let slot = bitcast<u32>(slots_load(token));
    return select(OUT_OF_RANGE, slot, slot == SKIPPED || slot / PAGE < params.pool);
#else
    if position < 0 || u32(position) / PAGE >= params.pages {
        return select(OUT_OF_RANGE, SKIPPED, position == -1);
    }
    let page = bitcast<u32>(block_table_load(token / params.length * params.pages + u32(position) / PAGE));
    return select(select(OUT_OF_RANGE, SKIPPED, page == SKIPPED), page * PAGE + u32(position) % PAGE, page < params.pool);
#endif
}

fn run(group: u32, thread: u32) {
    let token = group / PARTS;
    let start = token * (REST + LATENT + ROPE);
    let position = positions_load(token);
    let slot = find_slot(token, position);
    let channel = 4u * thread;
    if group % PARTS > 0u {
        let column = (group % PARTS - 1u) * 4u * THREADS + channel;
        if column < REST {
            // The bits of OUT_OF_RANGE are a NaN, which WGSL does not allow as a constant.
            let values = select(x_load4(start + column, REST - column), vec4f(bitcast<f32>(slot)), slot == OUT_OF_RANGE);
            rest_store4(token * REST + column, REST - column, values);
        }
    } else {
        var latent = vec4f();
        var gain = vec4f();
        if channel < LATENT {
            latent = x_load4(start + REST + channel, LATENT - channel);
            gain = weight_load4(channel, LATENT - channel) + params.weight_offset;
        }
        if channel < ROPE && slot < OUT_OF_RANGE {
            k_cache_store4(slot * ROPE + channel, ROPE - channel, rotated4(start + REST + LATENT, channel, position));
        }
        let rstd = inverseSqrt(sum_all(dot(latent, latent), thread) / f32(LATENT) + params.eps);
        if channel < LATENT && slot < OUT_OF_RANGE {
            v_cache_store4(slot * LATENT + channel, LATENT - channel, latent * rstd * gain);
        }
        if slot == OUT_OF_RANGE {
            flag_fault();
        }
    }
}
