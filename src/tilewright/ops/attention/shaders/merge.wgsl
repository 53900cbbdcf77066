// With w = e^(max - row_max):  out = Σ w acc / Σ w sum;  lse = row_max + ln Σ w sum.  Finished parts have sum = 1.
//
// A workgroup merges QUADS × 4 channels of one row. Its threads form LANES groups, each of which runs an online
// softmax over some of the parts. Their states are then reduced through shared memory.
//
// With `q_offsets`, the parts have HEADS rows for each sequence of a packed batch. Only those of one query are stored.

const LANES = THREADS / QUADS;

struct State {
    acc: vec4f,
    row_max: f32,
    row_sum: f32,
}
var<workgroup> states: array<State, THREADS>;

fn combined(a: State, b: State) -> State {
    let row_max = max(a.row_max, b.row_max);
    let weights = exp(vec2f(a.row_max, b.row_max) - row_max);
    return State(weights.x * a.acc + weights.y * b.acc, row_max, weights.x * a.row_sum + weights.y * b.row_sum);
}

fn run(group: u32, thread: u32) {
    let row = group / BLOCKS;
    let channel = (group % BLOCKS * QUADS + thread % QUADS) * 4u;
    var state = State(vec4f(), LOWEST, 0.0);
    for (var part = thread / QUADS; part < params.parts; part += LANES) {
        let at = part * params.rows + row;
        var loaded = State(vec4f(), maxes_load(at), {{ "sums_load(at)" if sums else "1.0" }});
        if channel < DIM {
            loaded.acc = accs_load4(at * DIM + channel, DIM - channel);
        }
        if bitcast<u32>(loaded.row_max) != NEGATIVE_INFINITY_BITS && !is_zero(loaded.row_sum) {
            state = combined(state, loaded);
        }
    }
    for (var span = THREADS / 2u; span >= QUADS; span /= 2u) {
        if thread >= span && thread < 2u * span {
            states[thread] = state;
        }
        workgroupBarrier();
        if thread < span {
            state = combined(state, states[thread + span]);
        }
    }
    if thread >= QUADS {
        return;
    }
#if q_offsets
    let token = bitcast<u32>(q_offsets_load(row / HEADS));
    if token >= params.tokens || bitcast<u32>(q_offsets_load(row / HEADS + 1u)) != token + 1u {
        return;
    }
    let out_row = token * HEADS + row % HEADS;
#else
    let out_row = row;
#endif
    let divisor = select(state.row_sum, 1.0, is_zero(state.row_sum));
    if channel < DIM {
        out_store4(out_row * DIM + channel, DIM - channel, state.acc / divisor);
    }
    if channel == 0u {
        lse_store(out_row, select(bitcast<u32>(state.row_max + log(divisor)), NEGATIVE_INFINITY_BITS, is_zero(state.row_sum)));
    }
}
