// A row's settings: its own in `settings`, (rows, 4), or else the params that all rows share.
//
// Both go through the same arithmetic, so they draw the same token.

const LOWEST_GAP = {{ LOWEST_GAP }};
const LEAST_NORMAL = {{ LEAST_NORMAL }};
const MOST_TEMPERATURE = {{ MOST_TEMPERATURE }};

struct Settings {
    is_greedy: bool,
    inverse_temperature: f32,
    top_k: f32,
    top_p: f32,
    min_gap: f32,
}

fn settings_of(row: u32) -> Settings {
#if settings
    let given = settings_load4(4u * row, 4u);
#else
    let given = vec4f(params.temperature, params.top_k, params.top_p, params.min_p);
#endif
    // As bits, since a temperature may be infinite, or so small that a driver would take it for 0.
    let bits = bitcast<i32>(given.x);
    let temperature = bitcast<f32>(clamp(bits, bitcast<i32>(f32(LEAST_NORMAL)), bitcast<i32>(f32(MOST_TEMPERATURE))));
    // WGSL's log may miss 0 at 1.
    let log_min_p = select(min(log(max(given.w, LEAST_NORMAL)), 0.0), 0.0, given.w == 1.0);
    let top_k = select(0.0, given.y, given.y < f32(VOCAB));
    return Settings(bits <= 0, 1.0 / temperature, top_k, given.z, select(LOWEST_GAP, log_min_p, given.w > 0.0));
}
