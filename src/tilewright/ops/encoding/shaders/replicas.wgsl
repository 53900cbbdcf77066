// dst += the sum of the REPLICAS rows of `replicas`, or, with no dst, replicas = 0. A thread takes a column.

fn run(group: u32, thread: u32) {
    let column = group * THREADS + thread;
    if column >= params.size {
        return;
    }
#if dst
    var total = dst_load(params.start + column);
#for copy in range(REPLICAS)
    total += replicas_load({{ copy }}u * params.size + column);
#endfor
    dst_store(params.start + column, total);
#else
    for (var row = 0u; row < REPLICAS; row++) {
        replicas_store(row * params.size + column, 0.0);
    }
#endif
}
