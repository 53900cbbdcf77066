// dst += the sum of the REPLICAS rows of `replicas`, or, with no dst, replicas = 0. A thread takes a column.

void run(uint group, uint thread) {
    let column = group * THREADS + thread;
    if (column >= params.size) return;
#if dst
    var total = dst_load(params.start + column);
    [ForceUnroll] for (uint row = 0; row < REPLICAS; row++) total += replicas_load(row * params.size + column);
    dst_store(params.start + column, total);
#else
    for (uint row = 0; row < REPLICAS; row++) replicas_store(row * params.size + column, 0.0);
#endif
}
