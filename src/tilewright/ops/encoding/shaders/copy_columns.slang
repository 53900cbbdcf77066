// Copies a matrix of `dims` columns into a wider one, from `column` on. A thread moves one value.

void run(uint group, uint thread) {
    let at = group * THREADS + thread;
    if (at >= params.size) return;
    wide_store(at / params.dims * params.width + params.column + at % params.dims, narrow_load(at));
}
