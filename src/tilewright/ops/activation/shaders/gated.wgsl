// y = activation(gate) * up. A thread takes four elements.
#include "functions.wgsl"

fn run(group: u32, thread: u32) {
    let index = (group * THREADS + thread) * 4u;
    if index < params.count {
        let remaining = params.count - index;
        y_store4(index, remaining, activate4(gate_load4(index, remaining)) * up_load4(index, remaining));
    }
}
