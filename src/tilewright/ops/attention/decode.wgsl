// out = softmax(scale * q·k) v for four rows, where the time goes in reading the keys and values.
//
// A tile has one key for each thread. First a thread scores its key against the four rows, which lie in shared
// memory. Then the threads regroup, CHUNKS of them to a value, eight channels each, and add up their share of the
// tile. Those shares meet only at the end.
#from "reduce.wgsl" import workgroup_reduce with context
{{ workgroup_reduce("max4", "vec4f", "max") }}
{{ workgroup_reduce("sum4", "vec4f", "sum") }}
#include "block.wgsl"

const LANES = THREADS / CHUNKS;
var<workgroup> queries: array<Floats8, 4u * CHUNKS>;
var<workgroup> weights: array<vec4f, THREADS>;
var<workgroup> offsets: array<u32, THREADS>;
var<workgroup> shares: array<vec4f, 2u * THREADS>;

fn products_with(offset: u32) -> vec4f {
    var products = vec4f();
    for (var channel = 0u; channel < DIM; channel += 8u) {
        let key = k_load8(offset + channel, DIM - channel);
#for row in range(4)
        products[{{ row }}] += dot8(key, queries[{{ row }}u * CHUNKS + channel / 8u]);
#endfor
    }
    return products;
}

fn run(group: u32, thread: u32) {
    if !locate_block(group) {
        return;
    }
    for (var slot = thread; slot < 4u * CHUNKS; slot += THREADS) {
        let channel = slot % CHUNKS * 8u;
        if channel < DIM {
            queries[slot] = q_load8(vector_of(slot / CHUNKS) * DIM + channel, DIM - channel);
        }
    }
    workgroupBarrier();

    let channel = thread % CHUNKS * 8u;
    var top = vec4f(LOWEST);
    var total = vec4f();
#for row in range(4)
    var acc{{ row }} = Floats8();
#endfor
    for (var first = block.start; first < block.stop; first += i32(KEYS)) {
        let key = first + i32(thread);
        let offset = key_offset(key);
        var scores = vec4f(LOWEST);
        if offset != ABSENT {
            scores = select(scores, scores4(products_with(offset)), keeps4(0u, key));
        }
        let new_top = max(top, max4(scores, thread));
        let shrink = exp(top - new_top);
        let own_weights = weights4(scores, new_top);
        top = new_top;
        total = total * shrink + unmasked(own_weights);
        weights[thread] = own_weights;
        // An absent key's weights are all masked, so any address will do, and the loads below need no branch.
        offsets[thread] = select(offset, 0u, offset == ABSENT);
        workgroupBarrier();

#for row in range(4)
        acc{{ row }} *= shrink[{{ row }}];
#endfor
        if channel < DIM {
            for (var step = 0u; step < CHUNKS; step += BATCH) {
#for ahead in range(BATCH)
                let slot{{ ahead }} = (step + {{ ahead }}u) * LANES + thread / CHUNKS;
                let value{{ ahead }} = v_load8(offsets[slot{{ ahead }}] + channel, DIM - channel);
#endfor
#for ahead in range(BATCH)
#for row in range(4)
                acc{{ row }} += Floats8(
                    weighted(weights[slot{{ ahead }}][{{ row }}], value{{ ahead }}[0]),
                    weighted(weights[slot{{ ahead }}][{{ row }}], value{{ ahead }}[1]),
                );
#endfor
#endfor
            }
        }
    }

    total = sum4(total, thread);
#for row in range(4)
    shares[2u * thread] = acc{{ row }}[0];
    shares[2u * thread + 1u] = acc{{ row }}[1];
    workgroupBarrier();
    for (var quad = thread; quad < 2u * CHUNKS; quad += THREADS) {
        var acc = vec4f();
        for (var lane = 0u; lane < LANES; lane++) {
            acc += shares[lane * 2u * CHUNKS + quad];
        }
        finish_row({{ row }}u, 4u * quad, top[{{ row }}], total[{{ row }}], acc);
    }
    workgroupBarrier();
#endfor
}
