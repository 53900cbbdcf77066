// y = x * factor. A thread scales four.

void run(uint group, uint thread) {
    let index = 4 * (group * THREADS + thread);
    if (index < params.count) {
        let remaining = params.count - index;
        y_store4(index, remaining, x_load4(index, remaining) * params.factor);
    }
}
