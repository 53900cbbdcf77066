// total = a + b, where b repeats every `period` elements. A thread adds four.

fn run(group: u32, thread: u32) {
    let chunk = group * THREADS + thread;
    let repeat = chunk / params.chunks;
    if repeat < params.repeats {
        let column = chunk % params.chunks * 4u;
        let index = repeat * params.period + column;
        let remaining = params.period - column;
        total_store4(index, remaining, a_load4(index, remaining) + b_load4(column, remaining));
    }
}
