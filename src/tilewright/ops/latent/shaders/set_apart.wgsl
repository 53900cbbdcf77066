// Sets apart the sequence of a packed batch that gains most from expansion, if any gains. One workgroup does it all.
#from "reduce.wgsl" import workgroup_reduce with context
{{ workgroup_reduce("largest", "f32", "max") }}
{{ workgroup_reduce("least", "u32", "min") }}

// A sequence of a bad length gains nothing, so it stays where attention will report it.
fn gain_of(sequence: u32) -> f32 {
    let queries = q_offsets_load(sequence + 1u) - q_offsets_load(sequence);
    let keys = kv_offsets_load(sequence + 1u) - kv_offsets_load(sequence);
    let gain = f32(queries) * (f32(keys) - 0.5 * f32(queries)) - params.break_even * f32(keys);
    return select(0.0, gain, queries > 0 && keys >= queries && u32(keys) <= params.capacity);
}

fn run(group: u32, thread: u32) {
    var gain = 0.0;
    var own = params.sequences;
    for (var sequence = thread; sequence < params.sequences; sequence += THREADS) {
        let other = gain_of(sequence);
        own = select(own, sequence, other > gain);
        gain = max(gain, other);
    }
    let most = largest(gain, thread);
    let chosen = least(select(params.sequences, own, gain == most), thread);
    let exists = chosen < params.sequences;
    // With none, this is an empty sequence after the last.
    let end = chosen + u32(exists);
    let keys = kv_offsets_load(end) - kv_offsets_load(chosen);
    for (var at = thread; at <= params.sequences; at += THREADS) {
        others_store(at, kv_offsets_load(at) - select(0, keys, at > chosen));
    }
    for (var entry = thread; entry < params.pages; entry += THREADS) {
        row_store(entry, select(-1, block_table_load(select(0u, chosen * params.pages + entry, exists)), exists));
    }
    if thread < 2u {
        own_queries_store(thread, q_offsets_load(select(chosen, end, thread == 1u)));
        own_keys_store(thread, i32(thread) * keys);
    }
}
