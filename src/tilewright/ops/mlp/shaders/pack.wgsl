// Lays out one layer in float32, padded with zeros: the weight by input, then the bias, then the weight by output.

fn run(group: u32, thread: u32) {
    let index = group * THREADS + thread;
    let by_input = (params.in_tile + 1u) * params.out_tile;
    if index >= by_input + params.in_tile * params.out_tile {
        return;
    }
    var input = index / params.out_tile;
    var output = index % params.out_tile;
    if index >= by_input {
        input = (index - by_input) % params.in_tile;
        output = (index - by_input) / params.in_tile;
    }
    var value = 0.0;
    if output < params.outputs && input < params.inputs {
        value = weight_load(output * params.inputs + input);
    }
#if bias
    if output < params.outputs && input == params.in_tile {
        value = bias_load(output);
    }
#endif
    packed_store(index, value);
}
