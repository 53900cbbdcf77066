// total = a + b, where b repeats every `period` elements. A thread adds four.

void run(uint group, uint thread) {
    let chunk = group * THREADS + thread;
    let repeat = chunk / params.chunks;
    if (repeat < params.repeats) {
        let column = chunk % params.chunks * 4;
        let index = repeat * params.period + column;
        let remaining = params.period - column;
        total_store4(index, remaining, a_load4(index, remaining) + b_load4(column, remaining));
    }
}
