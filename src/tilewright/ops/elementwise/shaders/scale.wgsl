// y = x * factor. A thread scales four.

fn run(group: u32, thread: u32) {
    let index = 4u * (group * THREADS + thread);
    if index < params.count {
        let remaining = params.count - index;
        y_store4(index, remaining, x_load4(index, remaining) * params.factor);
    }
}
