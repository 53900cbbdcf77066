// Copies a matrix of `dims` columns into a wider one, from `column` on. A thread moves one value.

fn run(group: u32, thread: u32) {
    let at = group * THREADS + thread;
    if at < params.size {
        wide_store(at / params.dims * params.width + params.column + at % params.dims, narrow_load(at));
    }
}
