// With w = e^(max - top):  out = Σ w acc / Σ w sum;  lse = top + ln Σ w sum.  Finished parts have sum = 1.
//
// A workgroup merges QUADS × 4 channels of one row. Its threads form LANES teams, each of which runs an online
// softmax over its share of the parts; the teams' states then meet in shared memory.

const LANES = THREADS / QUADS;

struct State {
    acc: vec4f,
    top: f32,
    total: f32,
}
var<workgroup> states: array<State, THREADS>;

fn combined(a: State, b: State) -> State {
    let top = max(a.top, b.top);
    let weights = exp(vec2f(a.top, b.top) - top);
    return State(weights.x * a.acc + weights.y * b.acc, top, weights.x * a.total + weights.y * b.total);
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
        if bitcast<u32>(loaded.top) != NEGATIVE_INFINITY_BITS && loaded.total != 0.0 {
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
    let divisor = select(state.total, 1.0, state.total == 0.0);
    if channel < DIM {
        out_store4(row * DIM + channel, DIM - channel, state.acc / divisor);
    }
    if channel == 0u {
        lse_store(row, select(bitcast<u32>(state.top + log(divisor)), NEGATIVE_INFINITY_BITS, state.total == 0.0));
    }
}
