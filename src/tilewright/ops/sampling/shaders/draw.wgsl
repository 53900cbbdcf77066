// The largest gap + noise among the kept tokens in each split of a row, and its column: the Gumbel-max trick.
//
// The noise comes from a hash of the state, the row and the token, as the reference defines it.
#include "filters.wgsl"
#from "split.wgsl" import each_key

fn mix_bits(word: u32) -> u32 {
    var x = (word ^ (word >> 16u)) * FIRST_MULTIPLIER;
    x = (x ^ (x >> 15u)) * SECOND_MULTIPLIER;
    return x ^ (x >> 15u);
}

fn absorb(seed: vec2u, word: u32) -> vec2u {
    let a = mix_bits(seed.x + word + INCREMENT);
    let b = mix_bits(seed.y ^ a);
    return vec2u(a + b, b);
}

// -log(-log(1 - u)). Winners have a tiny u, whose digits the series keeps.
fn gumbel(seed: vec2u, column: u32) -> f32 {
    let bits = mix_bits(mix_bits(column + seed.x) ^ seed.y);
    let u = (f32(bits) + 0.5) * (1.0 / 4294967296.0);
    let rest = (f32(~bits) + 0.5) * (1.0 / 4294967296.0);
    let series = u * (1.0 + u * (1.0 / 2.0 + u * (1.0 / 3.0 + u * (1.0 / 4.0 + u * (1.0 / 5.0 + u * (1.0 / 6.0))))));
    return -log(select(-log(rest), series, u < 0.0625));
}

// The two words that key this call's noise in one row. A row with a state of its own is that state's first.
fn row_seed(row: u32) -> vec2u {
    let at = row * params.state_stride;
    let seeded = absorb(vec2u(state_load(at), state_load(at + 1u)), 0u);
    let counted = absorb(absorb(seeded, state_load(at + 2u)), state_load(at + 3u));
    return absorb(counted, select(0u, row, params.state_stride == 0u));
}

fn run(group: u32, thread: u32) {
    let row = group / SPLITS;
    let own = settings_of(row);
    if own.is_greedy {
        if thread < 2u {
            draws_store(2u * group + thread, maxima_load(2u * group + thread));
        }
        return;
    }
    let seed = row_seed(row);
    let max_key = row_max_key(row, thread);
    let threshold = min(max(threshold_by_count(row, thread, own), threshold_by_mass(row, thread, own)), max_key);

    var best = NO_TOKEN;
#call each_key()
    let gap = gap_of(key, max_key, own);
    if key >= threshold && gap >= own.min_gap {
        best = better(best, Token(key_of(gap + gumbel(seed, column)), column));
    }
#endcall
    best = best_in_workgroup(best, thread);
    if thread < 2u {
        draws_store(2u * group + thread, best[thread]);
    }
}
