// low = norm(x) · a[adapter]ᵀ. A workgroup takes four ranks of one row, and its threads lie along K.
#from "reduce.wgsl" import workgroup_reduce with context
{{ workgroup_reduce("rank_sum", "vec4f", "sum") }}
{{ workgroup_reduce("square_sum", "f32", "sum") }}

const QUADS = (RANK + 3u) / 4u;

fn run(group: u32, thread: u32) {
    let row = group / QUADS;
    let rank = group % QUADS * 4u;
    let adapter = u32(adapters_load(row));
    var acc = vec4f();
    var squares = 0.0;
    // A row with no adapter skips the loop and not the sums, since a barrier needs uniform control flow.
    for (var k = select(K, 8u * thread, adapter < params.count); k < K; k += 8u * THREADS) {
        var inputs = x_load8(row * K + k, K - k);
        squares += dot8(inputs, inputs);
#if gain
        inputs = mul8(inputs, gain_load8(k, K - k) + splat8(params.weight_offset));
#endif
#for lane in range(4)
        acc[{{ lane }}] += dot8(inputs, a_load8((adapter * RANK + min(rank + {{ lane }}u, RANK - 1u)) * K + k, K - k));
#endfor
    }
    acc = rank_sum(acc, thread);
#if NORMED
    acc *= inverseSqrt(square_sum(squares, thread) / f32(K) + params.eps);
#endif
    if thread == 0u {
        low_store4(row * RANK + rank, RANK - rank, acc);
    }
}
